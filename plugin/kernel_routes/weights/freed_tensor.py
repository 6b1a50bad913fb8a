"""What a parameter becomes once only its packed form is kept.

It has the weight's shape, type, class and attributes, and no storage. Every use of it gives what
an ordinary tensor gives, or raises and changes nothing:

- An ATen op runs on an unpacked copy. What it writes is packed again, and a result that shares the
  copy's storage becomes a view of the weight.
- Assigning `.data` points this tensor at other values. Earlier views keep the old ones.
- Anything else needs storage. The weight gets it back for good, unless an engine serves it.
"""

import contextlib
import contextvars
import functools
import importlib
import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kernel_routes.cuda import upload
from kernel_routes.weights.activity import NOW, is_serving, serving
from kernel_routes.weights.values import Holder, State, Values, shares_storage, view_like

_aten = torch.ops.aten
_OVERWRITING = (_aten.copy_, _aten.fill_, _aten.zero_, _aten.uniform_, _aten.normal_)
# Their schemas say what they write, and they keep no address.
_TRUSTED_NAMESPACES = ("aten", "prims", "kernel_routes")
_VALUES = "_values_of_weight"
_KEEPS_ADDRESS = "_kernel_routes_keeps_address"
_is_identifying = contextvars.ContextVar("is_identifying", default=False)
_log = logging.getLogger(__name__)


def _unpacking_first(name: str) -> Callable[..., Any]:
    """For a method that changes a tensor's layout or storage in place."""

    def method(self: "FreedWeight", *args: Any, **kwargs: Any) -> Any:
        if self._values_of_weight.holder is Holder.ENGINE:
            raise self._values_of_weight.refusal(f"storage for {name} to change")
        restore(self)
        return getattr(self, name)(*args, **kwargs)

    return method


class FreedWeight(Tensor):
    """The name is for torch.compile's error, if compiled code reads such a weight."""

    _values_of_weight: Values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that makes a parameter of a weight's class gets an ordinary one."""
        kind = cls.__bases__[-1]
        return (nn.Parameter if kind is Tensor else kind)(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        with NOW.lock:
            _rebind(self, new)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and isinstance(args[0], Tensor) and _has_same_layout(self, args[0]):
            self.data = args[0]
            return self
        result: Tensor = _unpacking_first("set_")(self, *args, **kwargs)
        return result

    as_strided_ = _unpacking_first("as_strided_")
    resize_ = _unpacking_first("resize_")
    resize_as_ = _unpacking_first("resize_as_")
    share_memory_ = _unpacking_first("share_memory_")
    squeeze_ = _unpacking_first("squeeze_")
    t_ = _unpacking_first("t_")
    transpose_ = _unpacking_first("transpose_")
    unsqueeze_ = _unpacking_first("unsqueeze_")

    def module_load(self, other: Tensor, assign: bool = False) -> Tensor:
        """`load_state_dict` swaps the result in, which it cannot do with a view that is tracked."""
        if assign:
            return other.detach()
        return _wrapper(type(self), self._values_of_weight, self.copy_(other))

    # Torch would make these on the meta device.
    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        made: Tensor = self.new_empty(0).new(*args, **kwargs)
        return made

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.new_empty(0).new_tensor(*args, **kwargs)

    def _with_storage(self, what: str) -> Tensor:
        values = self._values_of_weight
        with NOW.lock:
            if values.holder is Holder.ENGINE and values.buffer and not is_serving():
                raise values.refusal(what)
            if values.holder is Holder.USER and values.buffer:
                _log.warning("Other code needs the %s of %s, so it is unpacked.", what, values.name)
            whole = values.unpack_for_good()
            values.must_stay_unpacked = True
        return view_like(self, whole)

    def data_ptr(self) -> int:
        if not _is_identifying.get():
            return self._with_storage("address").data_ptr()
        return int(self.untyped_storage().data_ptr() + self.storage_offset() * self.itemsize)

    const_data_ptr = data_ptr

    def untyped_storage(self) -> Any:
        values = self._values_of_weight
        if _is_identifying.get() and values.buffer:
            address = values.buffer.stored.data.data_ptr()
            return torch._C._construct_storage_from_data_pointer(
                address, values.device, values.nbytes
            )
        if _is_identifying.get():
            return values.unpack_for_good().untyped_storage()
        return self._with_storage("storage").untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_storage("storage").__dlpack__(*args, **kwargs)

    def __tvm_ffi_object__(self) -> Any:
        plain = self._with_storage("storage")
        return importlib.import_module("tvm_ffi").from_dlpack(plain)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)  # Raises for a type or device that NumPy lacks.
        if not force and self._values_of_weight.holder is not Holder.ENGINE:
            return self._with_storage("storage for NumPy to share").numpy()
        array.flags.writeable = False  # A write would not reach the weight.
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __copy__(self) -> Tensor:
        alias = _wrapper(type(self), self._values_of_weight, self)
        vars(alias).update(vars(self))
        self._values_of_weight.views[id(alias)] = alias
        return alias.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self._values_of_weight
        if not isinstance(self, nn.Parameter):
            if id(values) not in memo:  # Copies of views share a storage, as the views do.
                with NOW.lock, serving(False):
                    memo[id(values)] = values.read().clone()
            return view_like(self, memo[id(values)]).requires_grad_(self.requires_grad)
        values.flush()
        values.require_complete()
        if values.holder is not Holder.USER or values.buffer is None or not is_whole(self):
            return nn.Parameter(self.detach().clone(), self.requires_grad)
        copied = Values(self, values.device, Holder.USER)
        copied.move_into(values.buffer.clone(), values.name)
        return _wrapper(_class_for(nn.Parameter), copied, self).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved is a plain tensor. It waits on the host, so the GPU holds one at a time."""
        if isinstance(self, nn.Parameter):
            return torch._utils._rebuild_parameter, (self.data, self.requires_grad, OrderedDict())
        on_host = self.detach().to("cpu", copy=True)
        arguments = on_host, self.dtype, str(self.device), self.requires_grad
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, arguments

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{self._values_of_weight.name}{list(self.shape)}, held in packed form"


def _wrapper(kind: type, values: Values, layout: Tensor) -> Tensor:
    with torch.inference_mode(False):  # A view is of its base's kind.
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
    wrapper: Tensor = made
    return wrapper


def _view_of(values: Values, layout: Tensor) -> Tensor:
    if layout.is_neg() or layout.is_conj():
        raise values.refusal("negated or conjugated view")
    view = _wrapper(FreedWeight, values, layout)
    values.views[id(view)] = view
    return view


def _freed_in(tree: Any) -> list[FreedWeight]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, FreedWeight)]


def _dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    if func is torch.ops.prim.device.default:
        values = vars(args[0]).get(_VALUES)  # None while it is being made.
        return values.device if values else torch.device("meta")
    decomposed = func.decompose(*args, **kwargs)  # Inference mode leaves these whole.
    if decomposed is not NotImplemented:
        return decomposed
    values = _freed_in((args, kwargs))[0]._values_of_weight
    if func.namespace == "c10d":  # Their schemas do not say what they write.
        if func.overloadpacket.__name__ != "broadcast_":
            raise values.refusal("storage for a collective")
        return _write(func, _freed_in(args[0]), args, kwargs)
    if func.namespace not in _TRUSTED_NAMESPACES:
        args, kwargs = tree_map_only(
            FreedWeight, lambda t: t._with_storage(f"storage for {func}"), (args, kwargs)
        )
        return func(*args, **kwargs)
    if torch.Tag.inplace_view in func.tags or func.overloadpacket is _aten.set_:
        raise values.refusal(f"storage for {func}")
    if func.is_view and isinstance(args[0], FreedWeight):
        whole = torch.empty(values.shape, dtype=values.dtype, device="meta")
        layouts = func(view_like(args[0], whole), *args[1:], **kwargs)
        return tree_map_only(Tensor, functools.partial(_view_of, values), layouts)

    arguments = func._schema.arguments
    outs = {a.name: kwargs[a.name] for a in arguments if a.is_write and a.name in kwargs}
    if _freed_in(outs):
        return _write_outs(func, outs, args, kwargs)
    written = [given for a, given in zip(arguments, args, strict=False) if a.is_write]
    if targets := _freed_in(written):
        return _write(func, targets, args, kwargs)
    with NOW.lock:
        return _run_unpacked(func, args, kwargs)


def _run_unpacked(func: Any, args: Any, kwargs: Any) -> Any:
    wholes: dict[Values, Tensor] = {}
    freed_by_id: dict[int, Tensor] = {}

    def unpacked(freed: FreedWeight) -> Tensor:
        values = freed._values_of_weight
        if values not in wholes:
            wholes[values] = values.read()
        plain = view_like(freed, wholes[values])
        freed_by_id[id(plain)] = freed
        return plain

    def returned(result: Tensor) -> Tensor:
        if id(result) in freed_by_id and func._schema.is_mutable:
            return freed_by_id[id(result)]
        for values, whole in wholes.items():
            is_alias = torch._C._is_alias_of(result, whole)  # type: ignore[attr-defined]
            if is_alias and values.state is not State.UNPACKED:
                return _view_of(values, result)
        return result

    args, kwargs = tree_map_only(FreedWeight, unpacked, (args, kwargs))
    out: Any = upload.copy(*args[:2]) if func is _aten.copy_.default else func(*args, **kwargs)
    if func.namespace == "c10d":  # The unpacked copy must outlast it.
        torch.distributed.Work.unbox(out[1]).wait()
    return tree_map_only(Tensor, returned, out)


def _write(func: Any, targets: list[FreedWeight], args: Any, kwargs: Any) -> Any:
    values = targets[0]._values_of_weight
    if any(target._values_of_weight is not values for target in targets):
        if not func.__name__.startswith("_foreach_"):
            raise values.refusal("way to be written together with another such weight")
        for i in range(len(args[0])):
            func(*(a[i : i + 1] if isinstance(a, list) else a for a in args), **kwargs)
        return None
    with NOW.lock, serving(False):
        if _load_without_unpacking(func, targets[0], args):
            return targets[0]
        overwrites = func.overloadpacket in _OVERWRITING or func.namespace == "c10d"
        opened = [values.open(target, overwrites=overwrites) for target in targets]
        if not all(opened):
            return targets[0] if func._schema.returns else None
        out = _run_unpacked(func, args, kwargs)
        if values.holder is Holder.USER and values.buffer and values.buffer.is_captured:
            values.flush()  # Nothing runs before the graph's next replay.
        return out


def _load_without_unpacking(func: Any, target: FreedWeight, args: Any) -> bool:
    if func not in (_aten.copy_.default, _aten.fill_.Scalar) or values_of(args[1]):
        return False
    values = target._values_of_weight
    if values.write_vocabulary(target, args[1]):
        return True
    return func is _aten.copy_.default and values.stage(target, args[1])


def _write_outs(func: Any, outs: dict[str, Any], args: Any, kwargs: Any) -> Any:
    """An op resizes an `out` that does not fit, so it writes to copies first."""
    copies = tree_map_only(Tensor, Tensor.clone, outs)
    result = func(*args, **kwargs | copies)
    pairs = list(zip(tree_leaves(outs), tree_leaves(copies), strict=True))
    if any(out.shape != written.shape for out, written in pairs):
        raise _freed_in(outs)[0]._values_of_weight.refusal(f"storage for {func} to resize")
    targets = {id(written): out.copy_(written) for out, written in pairs}
    return tree_map_only(Tensor, lambda tensor: targets.get(id(tensor), tensor), result)


def _has_same_layout(freed: Tensor, other: Tensor) -> bool:
    """Then nothing but the values behind `freed` has to change."""
    if other.layout is not torch.strided or other.is_neg():
        return False
    is_alike = (freed.shape, freed.dtype, freed.device) == (other.shape, other.dtype, other.device)
    is_other_whole = is_whole(other) if values_of(other) else other.is_contiguous()
    return is_alike and is_whole(freed) and is_other_whole


def _rebind(tensor: FreedWeight, new: Tensor) -> None:
    if not isinstance(new, Tensor):
        raise TypeError(f"A weight's data must be a tensor, not a {type(new).__name__}.")
    old, given = tensor._values_of_weight, values_of(new)
    is_alike = _has_same_layout(tensor, new)
    if is_alike and given is old:
        return
    old.require_no_users_graph()
    is_loading = any(values and values.holder is Holder.LOADER for values in (old, given))
    if is_alike and not is_loading:
        tensor._values_of_weight = given or Values.sharing(new)
        if old.views.pop(id(tensor), None) is not None:
            tensor._values_of_weight.views[id(tensor)] = tensor
        NOW.changes += 1
        return
    for values in (old, given):
        if values and values.holder is Holder.ENGINE:
            raise values.refusal("way to change its layout, type or device")
    if given is not None:
        restore(new)
    if values_of(tensor):
        rebound = _ordinary_alias(tensor, torch.empty(0, dtype=old.dtype, device=old.device))
        rebound.data = new  # If torch refuses this, nothing has changed.
        if not old.views and tensor.grad is None:
            _swap(tensor, rebound)
            return
        restore(tensor)  # Its views may be assigned again, so they need storage too.
    tensor.data = new


@functools.cache
def _class_for(parameter: type) -> type:
    name = f"{parameter.__name__}FreedWeight"
    # Compile caches pickle classes by name.
    globals()[name] = kind = type(name, (FreedWeight, parameter), {"__module__": __name__})
    return kind


def values_of(tensor: object) -> Values | None:
    return tensor._values_of_weight if isinstance(tensor, FreedWeight) else None


def is_whole(freed: Tensor) -> bool:
    """Whether it shows its values as they are packed, and is no slice or transpose of them."""
    values = values_of(freed)
    assert values is not None
    is_alike = (freed.shape, freed.dtype) == (values.shape, values.dtype)
    return is_alike and freed.storage_offset() == 0 and freed.is_contiguous()


def identity(tensor: Tensor) -> object:
    """Equal for tensors that start in the same place."""
    return values_of(tensor) or tensor.data_ptr()


@contextlib.contextmanager
def identifying() -> Iterator[None]:
    """For code that only tells storages apart: a freed weight gives its packed form's address."""
    token = _is_identifying.set(True)
    try:
        yield
    finally:
        _is_identifying.reset(token)


def is_aliased(parameter: Tensor) -> bool:
    """Whether anything else refers to its storage, which then could not be freed."""
    is_referred_to = keeps_address(parameter) or bool(weakref.getweakrefs(parameter))
    return is_referred_to or shares_storage(parameter)


def keeps_address(parameter: Tensor) -> bool:
    """Whether other code took its address while it was freed, and may still use that."""
    return _KEEPS_ADDRESS in vars(parameter)


def _swap(tensor: Tensor, other: Tensor) -> None:
    """As `swap_tensors`, which would refuse a tensor that has views or was compiled against."""
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    torch._C._swap_tensor_impl(tensor, other)
    NOW.changes += 1


def free_storage(parameter: Tensor, values: Values) -> None:
    """Frees its storage. The Python object stays, so every reference to it follows."""
    wrapper = _wrapper(_class_for(type(parameter)), values, parameter)
    vars(wrapper).update(vars(parameter))
    _swap(parameter, wrapper.requires_grad_(parameter.requires_grad))


def _ordinary_alias(freed: Tensor, plain: Tensor) -> Tensor:
    kind = type(freed).__bases__[-1]
    with torch.inference_mode(False):
        made: Tensor = Tensor._make_subclass(kind, plain, freed.requires_grad and freed.is_leaf)
    vars(made).update(vars(freed))
    del vars(made)[_VALUES]
    return made


def ordinary(freed: Tensor, whole: Tensor) -> Tensor:
    """What that tensor would be, with its class and attributes, if `whole` were its storage."""
    with torch.inference_mode(False):
        return _ordinary_alias(freed, view_like(freed, whole))


def restore(tensor: Tensor) -> None:
    """Undoes `free_storage`, also for the views that were taken since."""
    values = values_of(tensor)
    assert values is not None
    whole = values.unpack_for_good()
    # A swap may have moved a view's Python object to other values.
    views = [view for view in values.views.values() if values_of(view) is values]
    values.views.clear()
    for freed in {id(each): each for each in (*views, tensor)}.values():
        plain = ordinary(freed, whole)
        if freed.is_leaf:
            plain.grad = freed.grad
        _swap(freed, plain)
        if values.must_stay_unpacked:
            vars(freed)[_KEEPS_ADDRESS] = True
