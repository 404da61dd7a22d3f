"""A stand-in for a GPU, so that machines without one still notice a tensor on the wrong side.

It computes on the processor. Like CUDA it refuses to mix its tensors with the host's, or to hand one to NumPy, and
under its autocast it convolves in half precision and interpolates in single, so that both types meet as they would.
"""

import threading
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda")
_AUTOCAST = threading.local()  # as torch's own is
_CONVOLUTIONS = (torch.conv3d, torch.conv_transpose3d, nn.functional.linear)


class OnGpu(Tensor):
    is_cuda, is_cpu = True, False
    halved_convolutions = 0

    def cpu(self):
        return self.as_subclass(Tensor).clone()

    def numpy(self):
        raise TypeError("NumPy cannot read a tensor on the GPU")

    __array__ = numpy

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function == Tensor.device.__get__:
            return GPU
        operands = tree_leaves((args, kwargs))
        if function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[0], OnGpu):
            operands = args[2:]  # indices may come from the host
        if any(type(operand) is Tensor and operand.ndim for operand in operands):
            raise RuntimeError(f"{function.__name__} mixes tensors on the GPU and on the host")
        if function is nn.functional.interpolate:
            args = (args[0].float(), *args[1:])
        if function not in _CONVOLUTIONS or not (getattr(_AUTOCAST, "is_on", False) or args[0].dtype == torch.half):
            return super().__torch_function__(function, types, args, kwargs)
        if not getattr(_AUTOCAST, "is_on", False) and any(
            isinstance(a, Tensor) and a.dtype != torch.half for a in args
        ):
            raise RuntimeError(f"{function.__name__} mixes types outside autocast")
        cls.halved_convolutions += 1
        halved = [arg.half().float() if isinstance(arg, Tensor) else arg for arg in args]
        return super().__torch_function__(function, types, halved, kwargs).half()


@contextmanager
def autocast(_device_type, enabled):
    before, _AUTOCAST.is_on = getattr(_AUTOCAST, "is_on", False), enabled
    yield
    _AUTOCAST.is_on = before


class PretendGpu(TorchFunctionMode):
    """Within it, whatever is made on or sent to "cuda" is an OnGpu."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is Tensor.to and args[1:2] == (GPU,):
            return args[0] if isinstance(args[0], nn.Parameter) else args[0].as_subclass(OnGpu)
        if kwargs.get("device") == GPU:
            return function(*args, **kwargs | {"device": "cpu"}).as_subclass(OnGpu)
        return function(*args, **kwargs)
