"""A small quantized tensor subclass, and an optimizer that keeps its state in one."""

import torch

aten = torch.ops.aten


class Packed(torch.Tensor):
    def __new__(cls, codes, scale, levels):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale, levels):
        self.codes, self.scale, self.levels = codes, scale, levels

    @classmethod
    def of(cls, tensor, levels=127):
        scale = tensor.abs().max()
        return cls((tensor / scale * levels).round().to(torch.int8), scale, levels)

    def unpacked(self):
        return self.codes * self.scale / self.levels

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.levels

    @staticmethod
    def __tensor_unflatten__(inner, levels, size, stride):
        return Packed(inner["codes"], inner["scale"], levels)

    def __repr__(self):
        return f"Packed({self.codes})"

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        own = args[0]
        if function in (aten.detach.default, aten.view.default, aten.alias.default):
            return Packed(own.codes, own.scale, own.levels)
        if function in (aten.clone.default, aten._to_copy.default):
            return Packed(own.codes.clone(), own.scale.clone(), own.levels)
        if function is aten.is_pinned.default:
            return False
        if function is not aten.copy_.default:
            raise NotImplementedError(function)
        other = args[1] if isinstance(args[1], Packed) else Packed.of(args[1])
        own.codes.copy_(other.codes)
        own.scale.copy_(other.scale)
        own.levels = other.levels
        return own


class Momentum8(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self, closure):
        closure()
        for each in self.param_groups[0]["params"]:
            old = self.state[each].get("momentum")
            momentum = each.grad + (0 if old is None else 0.9 * old.unpacked())
            self.state[each]["momentum"] = Packed.of(momentum, 63)
            each.data -= self.param_groups[0]["lr"] * momentum
