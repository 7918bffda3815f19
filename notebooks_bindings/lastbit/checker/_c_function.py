"""A function in a shared library as a kernel. include/lastbit/kernel.h has its signatures."""

import ctypes
import functools
import re
from pathlib import Path

import numpy as np

from lastbit._base.arrays import Array, DTypeLike, dtype_name, is_tensor, numpy_dtype
from lastbit._base.foreign import Fields, Foreign, Keywords
from lastbit._base.headers import get_include
from lastbit._ops.tables.config import read_rope_config

from . import _layouts
from ._contract import one_of
from ._kernel import Description, Handling, ThisProcess
from ._op import Op, WrongReturnError

_FIELD_TYPES: dict[str, type] = {
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "double": ctypes.c_double,
    "char*": ctypes.c_char_p,
    "const double*": ctypes.POINTER(ctypes.c_double),
    "const int64_t*": ctypes.POINTER(ctypes.c_int64),
}


@functools.cache
def _headers() -> str:
    return "".join(path.read_text(encoding="utf-8") for path in Path(get_include()).rglob("*.h"))


@functools.cache
def _constant(name: str) -> int:
    """The value of LASTBIT_`name`."""
    return int(re.findall(rf"\bLASTBIT_{name.upper()} = (\d+)", _headers())[0])


class _CArray(ctypes.Structure):
    """lastbit_array, which never changes."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 8),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("device", ctypes.c_int64),
    )


@functools.cache
def _struct(name: str) -> type[ctypes.Structure]:
    """The header's struct lastbit_`name`."""

    def field_type(c_type: str) -> type:
        if pointee := re.fullmatch(r"const lastbit_(\w+)\*", c_type):
            return ctypes.POINTER(_CArray if pointee[1] == "array" else _struct(pointee[1]))
        return _FIELD_TYPES[c_type]

    (body,) = re.findall(rf"struct lastbit_{name} {{(.*?)}}", _headers(), re.DOTALL)
    declarations = re.findall(r"^  (\w[\w *]*) (\w+);", body, re.MULTILINE)
    fields = [(field, field_type(c_type)) for c_type, field in declarations]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _filled(name: str, values: Fields) -> Foreign:
    """A pointer to such a struct, which keeps alive what its fields point to. None leaves a 0."""
    struct = _struct(name)
    types: Keywords = {field[0]: field[1] for field in struct._fields_}
    made = struct(ctypes.sizeof(struct))
    for field, x in values.items():
        if x is None:
            continue
        if field not in types:
            raise TypeError(f"a C function has no field for {field}")
        if isinstance(x, np.ndarray) or is_tensor(x):
            x = ctypes.pointer(_c_array(x))
        elif isinstance(x, tuple):
            x = (types[field]._type_ * len(x))(*x)
        setattr(made, field, x)
    return ctypes.pointer(made)


def _c_config(config: Keywords, position_ids: Array) -> Foreign:
    parsed = read_rope_config(config, positions=position_ids)
    kinds = {"rope_type": f"rope_{parsed.rope_type}", "mrope": f"mrope_{parsed.mrope}"}
    constants = {field: _constant(name) for field, name in kinds.items()}
    return _filled("call_config", parsed._asdict() | constants | {"layout": None})


def _c_array(x: Array) -> _CArray:
    if is_tensor(x):
        data, strides = x.data_ptr(), x.stride()
        device = _constant("cuda_0") + x.device.index if x.is_cuda else _constant("cpu")
    else:
        data, strides = x.ctypes.data, tuple(stride // x.itemsize for stride in x.strides)
        device = _constant("cpu")
    dtype = _constant(str(x.dtype).removeprefix("torch."))
    c_strides = (ctypes.c_int64 * x.ndim)(*strides)
    return _CArray(data, dtype, x.ndim, tuple(x.shape), c_strides, device)


class CFunction(ThisProcess):
    """The host of a C function. `_plain`, or the method named after the op, is that function as
    Python kernels are called."""

    def __init__(self, library: str, symbol: str) -> None:
        # The loader would not look for a bare name in the current folder.
        path = str(Path(library).resolve()) if Path(library).exists() else library
        try:
            self._symbol = ctypes.CDLL(path)[symbol]
        except OSError as error:
            raise ImportError(
                f"kernel: got {library!r}, wanted a library that loads ({error})"
            ) from None
        except AttributeError:
            raise ImportError(
                f"kernel: got {symbol!r}, wanted a function that {library} exports "
                '(in C++, declare it extern "C")'
            ) from None
        self.description = Description(symbol, (), None, {}, sees_every_input=False)

    def prepare(self, op: Op, handling: Handling) -> str | None:
        if f"struct lastbit_{op.name}_call " not in _headers():
            raise ValueError(f"op: got {op.name!r}, wanted one that kernel.h has a struct for")
        self._fn = self._plain if op.c_outputs else getattr(self, f"_{op.name}")
        if "eps" in op.keywords:
            self._fn = self._with_eps
        if "gradients" in op.contract.supports:
            raise ValueError("supports: got 'gradients', wanted what a C function can be asked for")
        kind = one_of("device", str(handling.device or "cpu").partition(":")[0], ("cpu", "cuda"))
        return super().prepare(op, handling._replace(arrays="numpy" if kind == "cpu" else "torch"))

    def _plain(self, *leading: Foreign, **options: Foreign) -> Array | list[Array]:
        """An op that has `c_outputs`. Its leading arguments are the first fields of its struct."""
        fields = [field[0] for field in _struct(f"{self._op.name}_call")._fields_]
        names = [name for name in fields if name not in ("size", "message")]
        inputs = dict(zip(names, leading, strict=False)) | options
        if "config" in inputs:
            inputs["config"] = _c_config(inputs["config"], inputs["position_ids"])
        outputs = {x.field: self._output(inputs[x.like], x.dtype) for x in self._op.c_outputs}
        results = self._call(inputs, **outputs)
        return results if len(results) > 1 else results[0]

    def _with_eps(self, *leading: Array, eps: float) -> Array | list[Array]:
        """C has no defaults, and a kernel without one for eps is always given it."""
        return self._plain(*leading, eps=eps)

    def _rope_tables(self, config: Keywords, position_ids: Array, dtype: DTypeLike) -> list[Array]:
        inputs = {"config": _c_config(config, position_ids), "position_ids": position_ids}
        entries = inputs["config"].contents.width // (1 + (self._op.declared["layout"] == "pair"))
        table = np.empty((*position_ids.shape[-2:], entries), numpy_dtype(dtype))
        return self._call(inputs, cos=self._output(table), sin=self._output(table))

    def _gated_delta_rule(
        self,
        q: Array,
        k: Array,
        v: Array,
        output_final_state: bool,
        inplace_state: bool = False,
        **options: Array,
    ) -> list[Array]:
        inputs = {"q": q, "k": k, "v": v} | options
        out = self._output(v)
        if inplace_state or not output_final_state:
            pool = options["initial_state"] if inplace_state else None
            return [*self._call(inputs | {"final_state": pool}, out=out), pool]
        offsets = options.get("cu_seqlens")
        sizes = k.shape[3], v.shape[3]
        if self._op.declared["state_layout"] == "vk":
            sizes = sizes[::-1]
        shape = (len(v) if offsets is None else len(offsets) - 1, v.shape[2], *sizes)
        return self._call(inputs, out=out, final_state=self._output(np.empty(shape, np.float32)))

    def _output(self, like: Array, dtype: str | None = None) -> _layouts.Placed:
        """NaNs, which show an element that is never written."""
        unwritten = np.full(like.shape, np.nan, numpy_dtype(dtype or dtype_name(like.dtype)))
        return _layouts.place(unwritten, "guarded", self._device)

    def _call(self, inputs: Fields, **outputs: _layouts.Placed) -> list[Array]:
        message = ctypes.create_string_buffer(_constant("message_size"))
        fields = {**inputs, **{name: out.array for name, out in outputs.items()}}
        fields["message"] = ctypes.cast(message, ctypes.c_char_p)
        call = _filled(f"{self._op.name}_call", fields)
        self._synchronise()
        status = self._symbol(call)
        self._synchronise()
        if status:
            raise RuntimeError(f"it returned {status}: {message.value.decode(errors='replace')}")
        for name, out in outputs.items():
            if out.changes().outside:
                raise WrongReturnError(f"{name}: it wrote beyond the ends of this output")
        return [out.array for out in outputs.values()]

    def _synchronise(self) -> None:
        if self._device:
            import torch

            torch.cuda.synchronize(self._device)
