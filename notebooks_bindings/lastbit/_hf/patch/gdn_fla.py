"""Stands in for FLA's gated delta rule, with its bits. What it cannot serve stays with FLA."""

import inspect

from lastbit._base.compare import compare
from lastbit._base.foreign import Foreign, Function, Keywords
from lastbit._base.profiles import FLA_NORM_SAMPLE, FLA_PROFILE
from lastbit._torch.state import tracked

from .gdn_operators import Call, Form
from .gdn_swap import PLAIN, GdnSwap, seeded_call
from .swap import Record, StaysEager, fla_within, note

_TEST_TOKENS = {"chunked": 150, "recurrent": 3}


class FlaSwap(GdnSwap):
    def __init__(self, name: str, function: Function, current: Function, record: Record) -> None:
        super().__init__(name, function, current, record, gpu_bits=True)
        self.profile = FLA_PROFILE
        self.body = self._by_fla
        taken = inspect.signature(fla_within(current)).parameters
        self.fla_only = tuple(name for name in taken if name not in self.parameters)
        """The keywords that FLA follows and eager ignores, such as cu_seqlens."""

    def _by_fla(self, **given: Foreign) -> Foreign:
        by_place = self.parameters[:3]  # HF's and FLA's names for q, k and v differ
        keywords = {name: x for name, x in given.items() if name not in by_place}
        return self.current(*[given[name] for name in by_place], **keywords)

    def call(self, given: Keywords, form: Form = PLAIN) -> Foreign:
        for name in self.fla_only:
            if given.get(name) is not None:
                note(self.token, f"it has {name}, and so stays with FLA")
                return self._by_body(given, form)
        return super().call(given, form)

    def _refusal(self, given: Keywords) -> str:
        if tracked(given.values()):
            return "it needs a gradient, and so stays with FLA"
        return self._obstacle(given)

    def require_parity(self, call: Call) -> None:
        self._require_envelope(call)
        q, v = call.query, call.value
        dtypes = [None if x is None else x.dtype for x in call.inputs()]
        kind = (q.device, call.use_qk_l2norm_in_kernel, q.shape[2:], v.shape[2:], *dtypes)
        if q.is_cuda:  # FLA does not run on a CPU
            self.tested(kind, lambda: self._test_against_fla(call), q.device, None)

    def _test_against_fla(self, like: Call) -> None:
        """With the model's own heads, because FLA compiles and tunes itself for each number."""
        (key_heads, key_size), (heads, value_size) = like.query.shape[2:], like.value.shape[2:]
        sizes = (key_size, value_size, heads // key_heads)
        tokens = _TEST_TOKENS[self.rule]
        if self.rule == "chunked" and like.use_qk_l2norm_in_kernel:
            tokens += FLA_NORM_SAMPLE // (2 * key_heads * key_size)
        call = seeded_call(like, 1, key_heads, tokens, *sizes)
        ours, _ = self.launch(self._run, call, count=False)
        for actual, expected in zip(ours, self._eager(call), strict=True):
            if not (comparison := compare(actual, expected)).equal:
                raise StaysEager(f"the self-test differs from this FLA: {comparison}")
