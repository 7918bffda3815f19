"""The plan that the suites of RoPE and of the gated delta rule share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from lastbit.checker._op import Op
from lastbit.checker._trial import Trial

_DEFAULT_SIZES = ((64, 64), (128, 128))


class HeadSuite(ABC):
    """The cases at one dtype. Only the contract's first dtype gets the whole suite."""

    def __init__(self, op: Op, dtype: str) -> None:
        self.op = op
        self.dtype = dtype
        self.whole = dtype == op.contract.dtypes[0]
        self.sizes = op.contract.sizes or _DEFAULT_SIZES
        self.batch = 2 if op.tries("batches") else 1

    def __iter__(self) -> Iterator[Trial]:
        if self.whole:
            yield from self._probes()
        yield from self._ordinary()
        yield from self._hard()
        if self.whole:
            yield from self._relations()
            yield from self._forms()
        yield from self._gradients()

    @abstractmethod
    def _probes(self) -> Iterator[Trial]: ...

    @abstractmethod
    def _ordinary(self) -> Iterator[Trial]: ...

    @abstractmethod
    def _hard(self) -> Iterator[Trial]: ...

    @abstractmethod
    def _relations(self) -> Iterator[Trial]: ...

    @abstractmethod
    def _forms(self) -> Iterator[Trial]:
        """The optional ways to call the op."""

    @abstractmethod
    def _gradients(self) -> Iterator[Trial]: ...
