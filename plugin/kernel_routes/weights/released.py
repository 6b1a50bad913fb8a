"""What a parameter becomes once only its packed form is kept.

It has the original's shape, type, class and attributes, and no storage.
"""

import contextlib
import contextvars
import functools
import importlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kernel_routes.cuda import upload
from kernel_routes.weights.activity import NOW, is_serving, serving
from kernel_routes.weights.values import Values

_aten = torch.ops.aten
_REPLACING = (_aten.copy_, _aten.fill_, _aten.zero_, _aten.uniform_, _aten.normal_)
_is_identifying = contextvars.ContextVar("is_identifying", default=False)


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
    torch._C._set_throw_on_mutable_data_ptr(made)  # As would C++ that asks for its address.
    made._values_of_weight = values
    if kind is HeldOnlyInPackedForm:
        values.views[id(made)] = made
    return made


def _write(func: Any, target: "HeldOnlyInPackedForm", args: Any, kwargs: Any) -> Any:
    with NOW.lock, serving(False):
        is_load = func in (_aten.copy_.default, _aten.fill_.Scalar) and not values_of(args[1])
        if is_load and target._values_of_weight.write_through(target, args[1]):
            return target
        is_replaced = func.overloadpacket in _REPLACING or func.namespace == "c10d"
        if target._values_of_weight.open(target, replaces=is_replaced) is None:
            return target
        args, kwargs = tree_map_only(HeldOnlyInPackedForm, _plain, (args, kwargs))
        if func is _aten.copy_.default:
            upload.copy(*args[:2])
            return target
        out = func(*args, **kwargs)
        if func.namespace == "c10d":  # The unpacked copy must outlast it.
            torch.distributed.Work.unbox(out[1]).wait()
    return target if isinstance(out, Tensor) else out


class HeldOnlyInPackedForm(Tensor):
    """The name is for torch.compile's error, if compiled code reads such a weight."""

    _values_of_weight: Values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            values = getattr(args[0], "_values_of_weight", None)  # None while it is being made.
            return values.device if values else torch.device("meta")
        decomposed = func.decompose(*args, **kwargs)  # Inference mode leaves these whole.
        if decomposed is not NotImplemented:
            return decomposed
        if func.is_view and isinstance(args[0], HeldOnlyInPackedForm):
            return args[0]._view(func, args[1:], kwargs)

        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.is_write]
        if func.namespace == "c10d":  # Their schemas do not say what they write.
            if func.overloadpacket.__name__ != "broadcast_":
                raise _stand_ins(args)[0]._values_of_weight.refusal("storage for a collective")
            written = args[0]
        targets = _stand_ins(written)
        if len({id(target._values_of_weight) for target in targets}) > 1:
            if not func.__name__.startswith("_foreach_"):
                raise targets[0]._values_of_weight.refusal("way to be written with another")
            for i in range(len(args[0])):
                func(*(a[i : i + 1] if isinstance(a, list) else a for a in args), **kwargs)
            return None
        if targets:
            return _write(func, targets[0], args, kwargs)
        with NOW.lock:
            args, kwargs = tree_map_only(HeldOnlyInPackedForm, _plain, (args, kwargs))
            return func(*args, **kwargs)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        values = self._values_of_weight
        whole = torch.empty(values.shape, dtype=values.dtype, device="meta")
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
        wanted = values.shape, self.stride(), self.dtype, self.device, 0
        fits = (new.shape, new.stride(), new.dtype, new.device, new.storage_offset()) == wanted
        if fits and values_of(new) is values:
            return
        if values.on_restore is None:  # The engine is still building or loading the model.
            restore(self)
            self.data = new.clone() if values_of(new) else new
        elif not fits:
            raise values.refusal("way to change its layout, type or device")
        elif values_of(new) or new.is_inference():
            self.detach().copy_(new)
        else:
            values.replace(new)

    def _with_storage(self, what: str) -> Tensor:
        values = self._values_of_weight
        if not (is_serving() or values.is_restored or values.on_restore is None):
            raise values.refusal(what)
        return _like(self, values.restore())

    def data_ptr(self) -> int:
        if _is_identifying.get() and self._values_of_weight.packed:
            return int(self.untyped_storage().data_ptr() + self.storage_offset() * self.itemsize)
        return self._with_storage("address").data_ptr()

    def untyped_storage(self) -> Any:
        if _is_identifying.get() and (packed := self._values_of_weight.packed):
            return packed.data.untyped_storage()
        return self._with_storage("storage").untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_storage("storage").__dlpack__(*args, **kwargs)

    def __tvm_ffi_object__(self) -> Any:
        plain = self._with_storage("storage")
        return importlib.import_module("tvm_ffi").from_dlpack(plain)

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


def _stand_ins(tree: Any) -> list[HeldOnlyInPackedForm]:
    return [t for t in tree_leaves(tree) if isinstance(t, HeldOnlyInPackedForm)]


def _plain(view: HeldOnlyInPackedForm) -> Tensor:
    return _like(view, view._values_of_weight.read())


@functools.cache
def _class_for(parameter: type) -> type:
    name = f"{parameter.__name__}HeldOnlyInPackedForm"
    # Compile caches pickle classes by name.
    globals()[name] = kind = type(name, (HeldOnlyInPackedForm, parameter), {"__module__": __name__})
    return kind


def values_of(tensor: object) -> Values | None:
    return tensor._values_of_weight if isinstance(tensor, HeldOnlyInPackedForm) else None


def identity(tensor: Tensor) -> object:
    """Equal for tensors that start in the same place."""
    return values_of(tensor) or tensor.data_ptr()


@contextlib.contextmanager
def identifying() -> Iterator[None]:
    """For code that only tells storages apart: a freed weight gives that of its packed form."""
    token = _is_identifying.set(True)
    try:
        yield
    finally:
        _is_identifying.reset(token)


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


def ordinary(freed: Tensor, whole: Tensor) -> Tensor:
    """What that tensor would be, with its class and attributes, if `whole` were its storage."""
    kind = type(freed).__bases__[-1]
    with torch.inference_mode(False):
        made: Tensor = Tensor._make_subclass(kind, _like(freed, whole))
    vars(made).update({k: v for k, v in vars(freed).items() if k != "_values_of_weight"})
    return made


def restore(parameter: Tensor) -> None:
    """Undoes `release`, also for the views that were taken since."""
    values = values_of(parameter)
    assert values is not None
    whole, values.packed = values.restore(), None
    # A view refers to its base, which cannot be swapped before it.
    freed = [*reversed(list(values.views.values())), parameter]
    values.views.clear()
    for tensor in freed:
        torch.utils.swap_tensors(tensor, ordinary(tensor, whole))
