"""After `warmup`, a model's calls rank and compile nothing."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmsmith
from gemmsmith.api.dispatch import needs
from gemmsmith.api.dispatch.watching import watching
from gemmsmith.api.functions import ROUTINES
from gemmsmith.runtime import cache, products
from gemmsmith.tuning.build import warming

torch = pytest.importorskip("torch")
nn = torch.nn

import gemmsmith.torch  # noqa: E402


class Small(nn.Module):
    """Its product is written by hand, so only running it shows what it needs."""

    def __init__(self):
        super().__init__()
        self.embedding, self.weight = nn.Embedding(5, 32).half(), nn.Parameter(torch.ones(32, 16).half(), False)

    def forward(self, ids):
        solution = {"tile_n": 16, "tile_k": 32, "tile_m": 16}
        return gemmsmith.matmul(self.embedding(ids), self.weight, activation="relu", solution=solution)


def test_nothing_is_left_to_rank_or_compile_and_the_tables_are_kept(monkeypatch, capfd):
    model, ids = Small().eval(), torch.arange(27).reshape(3, 9) % 5
    monkeypatch.setattr(warming, "MOST_PROCESSES", 1)
    monkeypatch.setattr(cache, "compile_kernel", None)  # Only the other processes can compile.
    gemmsmith.torch.warmup(model, max_tokens=40)
    assert "compiling" in capfd.readouterr().err
    ROUTINES.clear()
    products._product.cache_clear()
    for module, name in ((warming.Cores, "submit"), (products, "prepare")):
        monkeypatch.setattr(module, name, None)
    gemmsmith.torch.warmup(model, max_tokens=40)
    assert capfd.readouterr().err == ""
    with torch.no_grad():
        for tokens in (ids, ids[0, :1], ids[:2, :8]):
            expected = (model.embedding(tokens).float() @ model.weight.float()).relu()
            torch.testing.assert_close(model(tokens).float(), expected, atol=0.01, rtol=0.001)


@pytest.fixture
def swept(monkeypatch):
    """The products and standard sizes that `warmup` would prepare. Nothing is ranked or compiled."""
    found = set()
    monkeypatch.setattr(needs, "warm", lambda sweeps: found.update((s.product, x) for s in sweeps for x in s.sizes))
    return found


def assert_covered(swept, run):
    ROUTINES.forget_sizes()
    with watching() as seen:
        run()
    ROUTINES.forget_sizes()
    assert seen
    assert [sizes[:4] for product, sizes in seen if (product, product.standard(sizes[:4])) not in swept] == []


class LanguageModel(nn.Module):
    """It is called as those of transformers are."""

    main_input_name = "input_ids"

    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.head = nn.Embedding(96, 64), nn.Embedding(14, 64), nn.Linear(64, 96)
        self.mlp = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, input_ids, labels=None):
        logits = self.head(self.mlp(self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))))
        loss = labels is None or nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"logits": logits, "loss": loss}


@pytest.mark.parametrize("is_training", [False, True])
def test_a_language_model_is_covered_at_every_length(swept, is_training):
    model = gemmsmith.torch.swap(LanguageModel().train(is_training))
    gemmsmith.torch.warmup(model, max_tokens=700)
    for shape in ((1, 1), (1, 2), (5, 1), (1, 13), (33, 7), (50, 14)):
        ids = torch.zeros(shape, dtype=torch.long)
        with torch.set_grad_enabled(is_training):
            run = lambda: model(ids, labels=ids)["loss"].backward() if is_training else model(ids)  # noqa: B023, E731
            assert_covered(swept, run)
    assert max(Counter(sizes[1:] for _, sizes in swept).values()) < 120  # The weights' own sizes are not swept.


def test_fused_layers_are_covered_with_no_word_of_them(swept):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(96, 64, dtype=torch.bfloat16)
            self.weights = nn.ParameterList(
                torch.zeros(shape).bfloat16() for shape in ((160, 64), (160, 64), (64, 160))
            )

        def forward(self, ids):
            x = gemmsmith.torch.gated_mlp(self.tokens(ids), *self.weights)
            return gemmsmith.torch.linear_cross_entropy(x.flatten(0, 1), self.tokens.weight, ids.flatten())

    gemmsmith.torch.warmup(model := Fused(), max_tokens=640)
    for tokens in (5, 50, 100, 333, 600, 640):
        assert_covered(swept, lambda: model(torch.zeros(1, tokens, dtype=torch.long)).backward())  # noqa: B023


def test_layers_that_no_guessed_input_reaches_are_run_alone(swept):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Flatten(2), nn.Linear(16, 48), nn.LayerNorm(48), nn.Linear(48, 24))
    gemmsmith.torch.warmup(gemmsmith.torch.swap(model.eval()), max_tokens=300)
    with torch.no_grad():
        assert_covered(swept, lambda: model(torch.zeros(30, 3, 4, 4)))


def test_the_models_state_and_the_random_numbers_are_left_alone(swept):
    model = gemmsmith.torch.swap(nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout()))
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    gemmsmith.torch.warmup(model, max_tokens=20, inputs=lambda tokens: torch.randn(2 * tokens, 16))
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())
    assert [parameter.grad for parameter in model.parameters()] == [None] * 4
    assert_covered(swept, lambda: model(torch.zeros(40, 16)).sum().backward())


def test_a_skipped_product_gives_zeros_only_on_the_watching_thread():
    a, options = np.ones((8, 32), "f2"), {"target": "gfx942", "solution": {"tile_m": 16, "tile_n": 16, "tile_k": 32}}
    ROUTINES.forget_sizes()
    with watching(), ThreadPoolExecutor(1) as pool:
        assert (gemmsmith.matmul(a, a.T, out=np.full((8, 8), np.nan, "f2"), **options) == 0).all()
        assert (pool.submit(gemmsmith.matmul, a, a.T, out=np.zeros((8, 8), "f2"), **options).result() == 32).all()
    assert (gemmsmith.matmul(a, a.T, out=np.zeros((8, 8), "f2"), **options) == 32).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "call gemmsmith.torch.swap first"), ({"max_tokens": 0}, "whole number"), ({"inputs": 3}, "a function")],
)
def test_mistakes_are_refused(arguments, message):
    with pytest.raises(gemmsmith.Error, match=message):
        gemmsmith.torch.warmup(nn.Linear(4, 4), **arguments)


@pytest.mark.gpu
def test_training_after_warmup_ranks_and_compiles_nothing_and_is_right(monkeypatch):
    stock = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)).cuda()
    ours = gemmsmith.torch.swap(copy.deepcopy(stock).bfloat16())
    stock.load_state_dict(ours.state_dict())
    gemmsmith.torch.warmup(ours, max_tokens=400)
    monkeypatch.setattr(cache, "compile_kernel", None)
    monkeypatch.setattr(products, "prepare", None)
    for tokens in (1, 2, 7, 64, 65, 129, 333, 400):
        x, results = torch.randn(tokens, 256, device="cuda").bfloat16(), []
        for model, given in ((ours, x), (stock, x.float())):
            y = model(given)
            results.append([y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))])
        assert all((found - wanted).norm() < 0.02 * wanted.norm() for found, wanted in zip(*results, strict=True))
