from .._base.arrays import Array

class Schedule:
    @staticmethod
    def regular(steps: int, count: int, batch_first: bool) -> Schedule: ...
    @staticmethod
    def ragged(first: Array, lengths: Array, stride: int) -> Schedule: ...
