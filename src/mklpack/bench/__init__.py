"""`mklpack bench`. The command is the interface: nothing in this package is public.

`arguments` turns flags and `suites` into a plan. `harness` has one `worker` process for each runtime check
and time the `cases`, through the adapters in `runtimes`. `results` compares the times; `report` and `plot`
show them.
"""
