"""What a parameter becomes once only its packed form is kept.

It has the original's shape, type, class and attributes, and no storage.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kernel_routes.weights.values import Values, is_serving, serving


def _like(view: Tensor, whole: Tensor) -> Tensor:
    """The same view, of a tensor with storage."""
    layout = view.storage_offset() + whole.storage_offset(), view.shape, view.stride()
    return whole.new_empty(0, dtype=view.dtype).set_(whole.untyped_storage(), *layout)


def _stand_in(kind: type, values: Values, layout: Tensor) -> Any:
    made: Any = Tensor._make_wrapper_subclass(
        kind,
        layout.shape,
        strides=layout.stride(),
        storage_offset=layout.storage_offset(),
        dtype=layout.dtype,
        # On its real device, `other.data = weight` would hand `other` a null pointer.
        device=torch.device("meta"),
        dispatch_device=True,
    )
    made._values_of_weight = values
    return made


class HeldOnlyInPackedForm(Tensor):
    """The name is for torch.compile's error, if compiled code reads such a weight."""

    _values_of_weight: Values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            values = getattr(args[0], "_values_of_weight", None)  # None while it is being made.
            return values.packed.device if values else torch.device("meta")
        decomposed = func.decompose(*args, **kwargs)  # Inference mode leaves these whole.
        if decomposed is not NotImplemented:
            return decomposed
        if func.is_view and isinstance(args[0], HeldOnlyInPackedForm):
            return args[0]._view(func, args[1:], kwargs)
        if func.namespace == "c10d":  # Their schemas do not say what they write.
            raise _first(args)._values_of_weight.refusal("storage for a collective")

        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.is_write]
        targets = [t for t in tree_leaves(written) if isinstance(t, HeldOnlyInPackedForm)]
        if len({id(t._values_of_weight) for t in targets}) > 1:
            raise targets[0]._values_of_weight.refusal("way to be written together with another")
        for target in targets:
            target._values_of_weight.open()
        with serving(is_serving() and not targets):
            args, kwargs = tree_map_only(HeldOnlyInPackedForm, _plain, (args, kwargs))
        out = func(*args, **kwargs)
        return targets[0] if targets and isinstance(out, Tensor) else out

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        values = self._values_of_weight
        whole = torch.empty(values.packed.shape, dtype=values.packed.dtype, device="meta")
        layouts = func(_like(self, whole), *args, **kwargs)
        with torch.inference_mode(False):  # A view is of its base's kind.
            return tree_map_only(
                Tensor, lambda t: _stand_in(HeldOnlyInPackedForm, values, t), layouts
            )

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        values = self._values_of_weight
        wanted = values.packed.shape, self.stride(), self.dtype, self.device
        if (new.shape, new.stride(), new.dtype, new.device) != wanted:
            raise values.refusal("way to change its shape, strides, type or device")
        if isinstance(new, HeldOnlyInPackedForm) or new.is_inference():
            if getattr(new, "_values_of_weight", None) is not values:
                self.detach().copy_(new)
        elif new.storage_offset() == 0:
            values.replace(new)
        else:
            raise values.refusal("way to become a view of another tensor")

    def data_ptr(self) -> int:
        if not (is_serving() or self._values_of_weight.is_restored):
            raise self._values_of_weight.refusal("address")
        return _plain(self).data_ptr()

    def untyped_storage(self) -> Any:
        raise self._values_of_weight.refusal("storage")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise self._values_of_weight.refusal("storage")

    # What is saved, copied or printed is a plain tensor.
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to("cpu", copy=True).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{self._values_of_weight.name}{list(self.shape)}, held in packed form"


def _first(args: Any) -> HeldOnlyInPackedForm:
    return next(t for t in tree_leaves(args) if isinstance(t, HeldOnlyInPackedForm))


def _plain(view: HeldOnlyInPackedForm) -> Tensor:
    return _like(view, view._values_of_weight.read())


@functools.cache
def _class_for(parameter: type) -> type:
    name = f"{parameter.__name__}HeldOnlyInPackedForm"
    # Compile caches pickle classes by name.
    globals()[name] = kind = type(name, (HeldOnlyInPackedForm, parameter), {"__module__": __name__})
    return kind


def is_aliased(parameter: Tensor) -> bool:
    """Whether anything else refers to its storage, which then could not be freed."""
    storage = parameter.untyped_storage()
    is_part = storage.nbytes() != parameter.nbytes
    users = torch._C._storage_Use_Count(storage._cdata) - 1
    return is_part or users > 1 or bool(weakref.getweakrefs(parameter))


def release(parameter: Tensor, values: Values) -> None:
    """Frees its storage. The Python object stays, so every reference to it follows."""
    stand_in = _stand_in(_class_for(type(parameter)), values, parameter)
    vars(stand_in).update(vars(parameter))
    torch.utils.swap_tensors(parameter, stand_in)
