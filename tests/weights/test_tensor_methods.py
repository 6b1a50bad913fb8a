"""Each of torch's tensor methods gives on a freed weight what it does on a plain one, or raises."""

import contextlib
import warnings

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.errors import RouteError
from kernel_routes.layers.linear.layer import try_linear
from kernel_routes.transformers import pack_model
from support.packed_route import attach, layer_of
from support.tensors import gaussian

SIZE = 64  # Square, so that a transpose keeps the shape.
WEIGHT = gaussian(SIZE, SIZE, scale=0.02)
OTHER = gaussian(SIZE, SIZE, scale=0.02, seed=1)
# The first few that a plain tensor accepts are tried.
ARGUMENTS = [
    lambda: (),
    lambda: (OTHER.clone(),),
    lambda: (1,),
    lambda: (2,),
    lambda: (0, 1),
    lambda: (32, 128),
    lambda: ([8, 8],),
    lambda: (0, 1, 2),
    lambda: (torch.int16,),
    lambda: (OTHER.clone(), OTHER.clone()),
    lambda: (OTHER.clone(), 0.5),
    lambda: (OTHER > 0,),
    lambda: (OTHER > 0, 0.5),
    lambda: (OTHER > 0, OTHER.clone()),
    lambda: (0, torch.arange(SIZE)),
    lambda: (0, torch.arange(SIZE), OTHER.clone()),
    lambda: (0, torch.arange(2), 0.5),
    lambda: (0, torch.zeros(1, SIZE, dtype=torch.long), OTHER.clone()),
    lambda: ((torch.arange(SIZE),), OTHER.clone()),
    lambda: ((4, 4), (2, 1)),
    lambda: (OTHER.untyped_storage().clone(), 0, (SIZE, SIZE), (SIZE, 1)),
    lambda: (lambda value: 2 * value,),
    lambda: (OTHER.clone(), lambda a, b: a + b),
    lambda: (torch.Tensor,),
]
# What these return differs between any two tensors, or says what kind of object it is.
IDENTITIES = {
    *("data_ptr", "const_data_ptr", "__hash__", "_cdata", "__repr__", "__str__", "__format__"),
    *("__reduce__", "__reduce_ex__", "__getstate__", "__sizeof__", "__dir__", "__dict__"),
    *("__class__", "__doc__", "__module__", "__annotations__", "_python_dispatch", "_use_count"),
    *("new", "new_empty", "new_empty_strided", "_version", "_is_view", "_base"),
}


def weight_in_an_engine(device):
    layer = layer_of(WEIGHT.to(device, copy=True))
    layer.route = attach(layer)
    layer.multiply = lambda x: try_linear(layer, x, None)
    return layer


def weight_after_pack_model(device):
    layer = torch.nn.Linear(SIZE, SIZE, bias=False, dtype=torch.bfloat16)
    layer.weight.data = WEIGHT.to(device, copy=True)
    layer.multiply = layer.__call__
    return pack_model(layer)


def use(weight, name, arguments):
    torch.manual_seed(0)
    found = getattr(weight, name)
    if not callable(found):
        return found
    moved = [a.to(weight.device) if isinstance(a, torch.Tensor) else a for a in arguments()]
    return found(*moved)


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in leaves(item)]
    return [result]


def contents(value):
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        untyped = value.untyped() if isinstance(value, torch.TypedStorage) else value
        return torch.empty(0, dtype=torch.uint8).set_(untyped).numpy().tobytes()
    if isinstance(value, torch.Tensor) and not value.is_meta:
        dense = value.detach().clone().to_dense()
        as_bytes = dense.contiguous().flatten().clone().view(torch.uint8).cpu().numpy().tobytes()
        return value.shape, value.dtype, value.device, as_bytes
    is_simple = isinstance(value, int | float | str | torch.dtype | torch.device | None)
    return repr(value) if is_simple else type(value).__name__


def write_through(result):
    for leaf in leaves(result):
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
            with torch.no_grad():
                leaf.mul_(2)


def disagreement(make, device, name, arguments):
    """Raises if a plain weight refuses these arguments too."""
    plain = torch.nn.Parameter(WEIGHT.to(device, copy=True), requires_grad=False)
    expected = use(plain, name, arguments)
    layer = make(device)
    try:
        found = use(layer.weight, name, arguments)
    except (RouteError, RuntimeError, TypeError):
        unchanged = contents(layer.weight) == contents(WEIGHT.to(device))
        return None if unchanged else "it raised, and changed the weight"
    if name not in IDENTITIES:
        with contextlib.suppress(NotImplementedError):  # Of a layout that has no dense form.
            if [*map(contents, leaves(found))] != [*map(contents, leaves(expected))]:
                return "it returned something else"
    with contextlib.suppress(RuntimeError):  # As for a result whose elements overlap.
        write_through(expected)
        write_through(found)
    if plain.untyped_storage().nbytes() != WEIGHT.nbytes or plain.numel() > WEIGHT.numel():
        return None if layer.weight.shape == plain.shape else "the weight has another shape"
    if contents(layer.weight) != contents(plain):
        return "the weight has other values"
    if plain.shape == WEIGHT.shape and plain.isfinite().all():
        gemm = layer.multiply(torch.eye(SIZE, dtype=torch.bfloat16, device=device)[:4])
        if not torch.allclose(gemm.T, plain[:, :4], rtol=0, atol=1e-30):  # Subnormals flush.
            return "the layer multiplies by other values"
    return None


def accepts(name, arguments, device):
    try:
        use(torch.nn.Parameter(WEIGHT.to(device, copy=True), False), name, arguments)
    except Exception:
        return False
    return True


def assign(weight, index, value):
    weight[index] = value


INDEXING = {
    "list": lambda w: w[[1, 3]],
    "lists": lambda w: w[[1, 3], [2, 4]],
    "booleans": lambda w: w[[True, False] * (SIZE // 2)],
    "true": lambda w: w[True],
    "assign a number": lambda w: assign(w, 3, 0.5),
    "assign to a list": lambda w: assign(w, [1, 3], 0.5),
    "assign to a mask": lambda w: assign(w, w > 0, 0.5),
    "type": lambda w: w.float().type_as(w),
    "type name": lambda w: w.type(),
    "class": lambda w: type(w)(w.clone(), False),
    "as_tensor": lambda w: torch.as_tensor(w, dtype=torch.float32),
}


@pytest.mark.parametrize("call", INDEXING.values(), ids=INDEXING)
def test_what_torch_builds_from_python_values_lands_on_the_weights_device(call, device):
    plain = torch.nn.Parameter(WEIGHT.to(device, copy=True), False)
    weight = weight_after_pack_model(device).weight
    found, expected = call(weight), call(plain)
    assert contents(found) == contents(expected)
    assert contents(weight) == contents(plain)


@pytest.mark.parametrize("make", [weight_in_an_engine, weight_after_pack_model])
def test_each_method_agrees_with_a_plain_weight_or_raises(make):
    device, tried, wrong = "cpu", 0, {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in dir(torch.Tensor):
            is_method = callable(getattr(torch.Tensor, name, None))
            candidates = ARGUMENTS if is_method else ARGUMENTS[:1]
            accepted = [i for i, given in enumerate(candidates) if accepts(name, given, device)]
            for i in accepted[:2]:
                tried += 1
                if reason := disagreement(make, device, name, ARGUMENTS[i]):
                    wrong[name, i] = reason
    assert not wrong, str(wrong)
    assert tried > 700
