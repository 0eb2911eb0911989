"""What `explain` returns, for PyTorch and for ONNX: who runs each layer, and where the time goes."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.console import Console, Group

NO_SUCH_OPERATOR = "mklpack does not take this kind of operator by itself"
NOT_REACHED = "it is not reached with this input"

_LEAST_SHARE = 0.005  # for a line of its own, of a layer that there is no more to say of
_FEW_ROWS = 30  # so many are all printed
# What to do, by a phrase of the reason. Other reasons come with their own remedy, or have none.
_REMEDIES = {
    "raw features": "Whole numbers would lose the small ones. Asked for int8 it gets int16: let tune choose",
    "not along one axis": "mklpack leaves the convolutions of images, so nothing needs doing",
    "too small": "Nothing needs doing",
    "as fast": "Longer inputs or larger batches may gain",
    "backward pass": "For inference, call the model under torch.no_grad()",
    "also inputs of the model": "Export it without keep_initializers_as_inputs",
    "weights are not float32": "Export the model in float32, and give mklpack a precision instead",
}


class Row(NamedTuple):
    """One layer in a `Report`.

    Attributes
    ----------
    name : str
        The layer's name, as a plan has it.
    kind : str
        Its class, or its operator.
    accelerated : bool
        Whether mklpack runs it.
    precision : str or None
        The precision that mklpack runs it in; None if it does not.
    share : float
        Its share of the model's time, from 0 to 1, without that of the layers within it.
    reason : str
        Why it was left or kept wider than asked, and what to do; or `""`.
    """

    name: str
    kind: str
    accelerated: bool
    precision: str | None
    share: float
    reason: str


class Timed(NamedTuple):
    """What a door has measured of one layer."""

    name: str
    kind: str
    precision: str | None  # None if mklpack does not run it
    seconds: float
    reason: str


class Report:
    """What `explain` returns: a table of a model's layers, the costliest first.

    Print it, show it in a notebook, or index and iterate it for its rows.

    Parameters
    ----------
    runtime : str
        The name of what runs the layers that mklpack does not.
    layers : iterable
        What `explain` has measured of each layer.

    Attributes
    ----------
    rows : list of Row
        One for each layer.
    seconds : float
        The time of all the layers together, in one run.
    """

    def __init__(self, runtime: str, layers: Iterable[Timed]) -> None:
        ranked = sorted(layers, key=lambda layer: -layer.seconds)
        self.runtime = runtime
        self.seconds = sum(layer.seconds for layer in ranked)
        self.rows = [
            Row(
                name,
                kind,
                precision is not None,
                precision,
                seconds / (self.seconds or 1),
                _with_remedy(reason),
            )
            for name, kind, precision, seconds, reason in ranked
        ]

    @property
    def share(self) -> float:
        """The share of the time that is spent in mklpack, from 0 to 1."""
        return sum(row.share for row in self.rows if row.accelerated)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def __repr__(self) -> str:
        return "\n".join(line.rstrip() for line in self._printed().export_text().splitlines())

    def _repr_html_(self) -> str:
        return self._printed().export_html(inline_styles=True, code_format="<pre>{code}</pre>")

    def __rich__(self) -> Group:
        return self.table()

    def table(self, most: int | None = None) -> Group:
        """Lay the report out for `rich` to print. Each reason stands once, below the table.

        Parameters
        ----------
        most : int, optional
            The most layers to give a line of their own.

        Returns
        -------
        rich.console.Group
            A summary, the table and the reasons.
        """
        from rich.console import Group
        from rich.table import Column, Table
        from rich.text import Text

        has_line = [len(self) <= _FEW_ROWS or not _is_trifling(row) for row in self.rows]
        shown = [row for row, wanted in zip(self.rows, has_line, strict=True) if wanted][:most]
        notes = {
            reason: number
            for number, reason in enumerate(dict.fromkeys(r.reason for r in shown if r.reason), 1)
        }
        columns = "kind", "run by", "precision", Column("time", justify="right"), "why"
        table = Table(Column("layer", overflow="fold"), *columns, box=None, pad_edge=False)
        for row in shown:
            runner = "mklpack" if row.accelerated else self.runtime
            note = f"({notes[row.reason]})" if row.reason else ""
            cells = row.name or "(the model)", row.kind, runner, row.precision or "", f"{row.share:.1%}", note
            table.add_row(*(Text(printable(cell)) for cell in cells))
        if rest := len(self) - len(shown):
            table.add_row(
                f"{rest} more", "", "", "", f"{abs(bool(self.seconds) - sum(r.share for r in shown)):.1%}"
            )
        count = sum(row.accelerated for row in self.rows)
        summary = (
            f"mklpack runs {count} of {len(self)} layers, in {self.share:.0%} of {self.seconds * 1e3:,.2f} ms"
        )
        return Group(
            Text(summary), table, *(Text(f"({n}) {printable(reason)}") for reason, n in notes.items())
        )

    def _printed(self) -> Console:
        """Wide enough to break no name."""
        from rich.console import Console

        console = Console(file=io.StringIO(), record=True, width=10_000, force_jupyter=False)
        console.print(self)
        return console


def printable(text: str) -> str:
    """A name from a file must not move a terminal's cursor."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _is_trifling(row: Row) -> bool:
    is_plain = row.reason.startswith((NO_SUCH_OPERATOR, NOT_REACHED)) or (
        row.precision == "float32" and not row.reason
    )
    return is_plain and row.share < _LEAST_SHARE


def _with_remedy(reason: str) -> str:
    remedy = next((remedy for phrase, remedy in _REMEDIES.items() if phrase in reason), None)
    return f"{reason}. {remedy}" if remedy and ". " not in reason else reason
