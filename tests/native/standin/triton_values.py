"""Gives values to Triton's launches.

Triton compiles each kernel for sm_90, and it is launched as on a GPU. The bytes that reach the driver are decoded by
the compiled variant's signature, checked against what that variant assumes, and handed to Triton's interpreter. So a
wrong variant or a wrong argument gives wrong values, or ends the process.
"""

import ctypes
import itertools
import os
from contextlib import ExitStack
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from . import enqueue, exits_on_error, set_hook

_NUMBERS = {"i1": "bool", "u1": "bool", "i32": "int32", "i64": "int64", "u32": "uint32", "u64": "uint64"}
_NUMBERS |= {"fp32": "float32", "fp64": "float64"}
_DriverHook = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 2, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p))
_sources = {}  # by the driver's handle for each compiled kernel


def _decoded(source, pointers):
    values, pointers = {}, map(pointers.__getitem__, itertools.count())
    for name, kind in source.signature.items():
        position = source.fn.arg_names.index(name)
        if kind == "constexpr":
            value = source.constants[position,]
            is_specialised = type(value) is int and not source.fn.params[position].is_constexpr
            values[name] = interpreter._implicit_cvt(value) if is_specialised else value
            continue
        dtype = np.dtype("uint64" if kind.startswith("*") else _NUMBERS[kind])
        value, type_ = np.frombuffer(ctypes.string_at(next(pointers), dtype.itemsize), dtype), tl.str_to_ty(kind, None)
        for attribute, number in source.attrs.get((position,), ()):
            # Inductor also gives this attribute to a float that it passes by value, where it means nothing.
            if attribute == "tt.divisibility" and not kind.startswith("fp"):
                assert int(value[0]) % number == 0, f"{source.name} assumes that {number} divides {name} = {value[0]}"
        values[name] = tl.tensor(interpreter.TensorHandle(value.copy(), type_), type_)
    return values


@cache
def _rewritten(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _from_torch(function, x):
    with torch._C._DisableTorchDispatch():
        values = function(torch.tensor(x.handle.data)).numpy()
    return tl.tensor(interpreter.TensorHandle(values, x.dtype), x.type)


def _interpret(kernel, grid, values):
    """The interpreter is meant for a process in which no function is compiled, so each call is sent to it here."""
    modules = set()

    def call(jitted, *args, **kwargs):
        if id(jitted.fn.__globals__) not in modules:
            modules.add(id(jitted.fn.__globals__))
            stack.callback(interpreter._patch_lang(jitted.fn).restore)
        return _rewritten(jitted.fn)(*args, **kwargs)

    with ExitStack() as stack, np.errstate(all="ignore"):
        stack.enter_context(patch.object(JITFunction, "__call__", call))
        stack.enter_context(patch.multiple(libdevice, **_LIBDEVICE))
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*program)
            kernel(**values)


# Inductor's code calls these, which the interpreter lacks.
_LIBDEVICE = {name: partial(_from_torch, getattr(torch, name)) for name in ("erf", "exp", "rsqrt", "sqrt", "tanh")}


@_DriverHook
@exits_on_error
def _on_launch(function, stream, x, y, z, pointers):
    if source := _sources.get(function):
        values = _decoded(source, pointers)
        enqueue(stream, lambda: _interpret(source.fn, (x, y, z), values))


def _mend_interpreter():
    """It truncates casts to bfloat16, multiplies bfloat16's bits as integers, and rounds twice in an FMA."""
    builder = interpreter.InterpreterBuilder
    cast, dot, patch_tensor = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor

    def rounding_cast(self, source, to):
        if source.dtype.scalar == tl.float32 and to.scalar == tl.bfloat16:
            bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
            return interpreter.TensorHandle(bits, to.scalar)
        return cast(self, source, to)

    def wide_dot(self, a, b, *rest):
        a, b = (cast(self, x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
        return dot(self, a, b, *rest)

    def fma(self, a, b, c):
        return interpreter.TensorHandle((a.data.astype(np.longdouble) * b.data + c.data).astype(c.data.dtype), c.dtype)

    def with_index(tensor, scope):
        """Triton 3.6 calls `int` on an array of one element, which NumPy now refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl, builder.create_dot, builder.create_fma = rounding_cast, wide_dot, fma
    interpreter._patch_lang_tensor = with_index


def install():
    load = CompiledKernel._init_handles

    def load_and_note(kernel):
        load(kernel)
        _sources[kernel.function] = kernel.src

    CompiledKernel._init_handles = load_and_note
    _mend_interpreter()
    set_hook("on_driver_launch", _on_launch)
    # Inductor would otherwise load its kernels past Triton, and time several forms of each in the interpreter.
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    os.environ["TORCHINDUCTOR_DETERMINISTIC"] = "1"
