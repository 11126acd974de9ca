import itertools
import threading

import jax
import numpy as np
import optax
import pytest

import treadle
from tests import toys
from tests.toys import assert_same_bits, make_step, make_trainer, run_steps, values
from treadle import TreadleError, actions, data, plugins
from treadle.step import Fused


def counter(**options):
    """A trainer whose weight is minus the sum of its batches' means."""
    return make_trainer(toys.scalar_model(), optax.sgd(1.0), toys.linear_loss, **options)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("variant", ["plain", "batch norm", "plugins", "scalar"])
def test_fused_and_single_steps_give_the_same_bits(variant, count):
    model, loss, options = toys.Net(), toys.net_loss, {"layout": toys.devices(count)}
    if variant == "plain":
        model, loss = toys.mlp_params(), toys.mlp_loss
    elif variant == "plugins":
        options["plugins"] = [plugins.Accumulate(2), plugins.EMA(0.9), plugins.ClipByNorm(1.0)]
    elif variant == "scalar":

        def loss(model, batch):
            return toys.net_loss(model, batch)[0].mean()

    loader = data.Loader(toys.examples(75), 16, shuffle=True)
    trainer = make_trainer(model, optax.adamw(1e-2), loss, **options)
    assert Fused.if_possible(trainer.step.programs, trainer.state, loader)
    trainer.fit(loader, epochs=3)
    assert_same_bits(trainer.state, run_steps(trainer.step, loader.batches(epochs=3)))


def test_fusing_makes_no_action_late_and_traces_once(tmp_path):
    traces, seen = [], {}

    def loss(model, batch):
        traces.append(1)
        return toys.mlp_loss(model, batch)

    loader = data.Loader(toys.examples(50), 8, shuffle=True)
    trainer = make_trainer(toys.mlp_params(), optax.sgd(0.1), loss, run_dir=tmp_path)
    trainer.schedule(lambda e: seen.update({e.step: trainer.step.model(e.state)}), every_steps=5)
    trainer.fit(loader, steps=12, checkpoint_every_steps=5)
    assert (treadle.Checkpoints(tmp_path).steps(), list(seen)) == ([5, 10, 12], [5, 10])
    assert len(traces) == 1
    step = make_step(toys.mlp_params(), optax.sgd(0.1), toys.mlp_loss)
    for count, params in seen.items():
        batches = itertools.islice(loader.batches(epochs=2), count)
        assert_same_bits(params, run_steps(step, batches).params)


def test_history_has_exact_means_for_training_and_each_named_set():
    trainer = make_trainer(toys.scalar_model(), optax.sgd(1.0), toys.value_loss)
    sets = {"near": data.Loader(values(1, 2, 3), 2), "far": [values(8)]}
    result = trainer.fit(data.Loader(values(0, 0, 0, 0, 10), 4), sets, epochs=2)
    rows = [("train", 2, 5), ("near", 2, 3), ("far", 8, 1)]
    assert result.history == [
        {"step": 2 * epoch, "split": split, "epoch": epoch, "loss": loss, "count": count}
        for epoch in (1, 2)
        for split, loss, count in rows
    ]
    assert (result.steps, result.resumed_from, result.metrics["far"]["loss"]) == (4, None, 8)


def test_validation_by_steps_also_ends_the_run_and_keeps_the_best_model():
    result = counter().fit([values(1)], [values(-1)], steps=7, eval_every_steps=3)
    assert [row["step"] for row in result.history if row["split"] == "valid"] == [3, 6, 7]
    assert (result.best_model["w"], result.model["w"]) == (-3, -7)


def test_a_second_fit_goes_on_and_leaves_the_first_result_valid():
    trainer, loader = counter(), data.Loader(values(1, 2, 3), 1)
    first, second = trainer.fit(loader, steps=2), trainer.fit(loader, epochs=2)
    assert (first.model["w"], second.model["w"], second.resumed_from) == (-3, -12, 2)


@pytest.mark.parametrize("wrap", [lambda x: data.Loader(x, 1), lambda x: list(data.Loader(x, 1))])
def test_a_non_finite_loss_stops_the_run_and_nothing_later_is_saved(wrap, tmp_path):
    train = wrap(values(1, 1, 1, 1, 1, 1, np.nan, 1, 1, 1, 1, 1))
    with pytest.raises(treadle.NonFiniteLoss, match="at step 7"):
        counter(run_dir=tmp_path).fit(train, epochs=1, checkpoint_every_steps=5)
    assert treadle.Checkpoints(tmp_path).steps() == [5]


def test_two_optimizers_share_one_step_and_one_batch():
    drawn = []

    def batches():
        while True:
            drawn.append(1)
            yield values(1)

    optimizer = optax.partition({"g": optax.sgd(1.0), "d": optax.sgd(2.0)}, {"g": "g", "d": "d"})
    trainer = make_trainer({"g": 0.0, "d": 0.0}, optimizer, lambda m, b: (m["g"] + m["d"]) * b["x"])
    assert trainer.fit(batches(), steps=10).model == {"g": -10, "d": -20}
    assert len(drawn) == 10


def test_an_iterator_carries_on_across_fits_and_stops():
    trainer, stream = counter(), (values(n) for n in itertools.count(1))
    trainer.schedule(lambda event: event.stop(), at_steps=[3])
    assert [trainer.fit(stream, steps=n).model["w"] for n in (2, 5, 5)] == [-3, -6, -15]


def test_steps_that_end_with_an_iterables_epoch_count_it():
    assert [row["epoch"] for row in counter().fit([values(1)] * 2, steps=4).history] == [1, 2]


def test_other_data_is_refused_without_a_run_directory_too():
    trainer = counter()
    trainer.fit(data.Loader(values(1, 2, 3, 4), 1), epochs=1)
    with pytest.raises(TreadleError, match="4 steps on other data"):
        trainer.fit(data.Loader(values(1, 2, 3, 4), 2), epochs=2)


def test_a_loaders_flagged_rows_may_hold_anything():
    flagged = values(2, np.nan, 4) | {"_valid": np.array([True, False, True])}
    assert counter().fit(data.Loader(flagged, 3), epochs=1).model["w"] == -3


def test_a_nan_gradient_in_the_last_step_is_not_returned():
    trainer = make_trainer({"w": 0.0}, optax.sgd(1.0), lambda m, b: (m["w"] ** 2) ** 0.5 * b["x"])
    with pytest.raises(TreadleError, match="w is NaN after step 1"):
        trainer.fit([values(1)], steps=1)


def test_a_grain_loader_trains_and_evaluates():
    grain = pytest.importorskip("grain")
    rows = [{"x": np.float32(n)} for n in (0, 0, 0, 0, 10)]
    loader, trainer = grain.MapDataset.source(rows).batch(4).to_iter_dataset(), counter()
    result = trainer.fit(loader, loader, epochs=2)
    assert (result.steps, result.metrics["valid"]) == (4, {"loss": -40, "count": 5})


@pytest.mark.slow
def test_a_pytorch_loader_trains_and_evaluates():
    torch = pytest.importorskip("torch")
    rows = [{"x": torch.tensor(float(n)), "name": f"{n}.png"} for n in (0, 0, 0, 0, 10)]
    loader = torch.utils.data.DataLoader(rows, batch_size=4)
    result = counter().fit(loader, loader, epochs=2)
    assert (result.steps, result.metrics["valid"]) == (4, {"loss": -40, "count": 5})


def test_no_thread_outlives_a_fit_that_fails():
    trainer, before = counter(), set(threading.enumerate())
    trainer.schedule(lambda event: 1 / 0, at_steps=[2])
    loader = data.Loader(values(*range(64)), 2, transforms=[data.Map(dict)], workers=2)
    with pytest.raises(ZeroDivisionError, match="at step 2"):
        trainer.fit(loader, epochs=1)
    assert set(threading.enumerate()) <= before
    assert trainer.evaluate([values(1)])["loss"] == -3


@pytest.mark.slow
def test_the_rate_finder_suggests_a_working_rate_and_changes_nothing():
    model, loader = toys.Net(), data.Loader(toys.examples(200), 16, shuffle=True)

    def fit():
        return make_trainer(model, optax.sgd(0.1), toys.net_loss).fit(loader, epochs=1)

    alone = fit()
    options = {"low": 1e-4, "high": 1e4, "steps": 80, "layout": toys.devices()}
    curve = treadle.find_learning_rate(model, optax.sgd, toys.net_loss, loader, **options)
    assert 1e-2 < curve.suggestion < 1
    assert len(curve.rates) == len(curve.losses) < 80
    assert fit().params_sha256 == alone.params_sha256


def test_the_profiler_window_is_closed_even_if_training_ends_inside_it(tmp_path):
    trainer, profile = counter(), actions.Profile(tmp_path, start=2, stop=50)
    trainer.schedule(profile, at_steps=profile.at_steps)
    trainer.fit([values(1)], steps=4)
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_progress_is_plain_lines_off_a_terminal(capsys):
    counter(progress=True).fit([values(1)], [values(1)], steps=2, eval_every_steps=2)
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err) == ("", False)
    assert jax.default_backend().upper() in err.splitlines()[0]
    assert "step 2/2  loss" in err
    assert "step 2  valid  loss -2  count 1" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either epochs=N or steps=N"),
        ({"epochs": 1, "steps": 1}, "either epochs=N or steps=N"),
        ({"epochs": 0}, "epochs must be"),
        ({"epochs": 1, "monitor": "loss"}, "need validation data"),
        ({"epochs": 1, "checkpoint_every_steps": 1}, "run_dir"),
        ({"epochs": 1, "valid": iter([])}, "afresh at each pass"),
        ({"epochs": 1, "valid": [values(1)], "monitor": "f1"}, "mode='min' or"),
        ({"epochs": 1, "valid": [values(1)], "monitor": "f1", "mode": "max"}, "are loss, count"),
        ({"epochs": 2, "train": iter([values(1)])}, "read only once"),
        ({"steps": 2, "train": iter([values(1)])}, "no batch after step 1"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(TreadleError, match=message):
        counter().fit(**{"train": [values(1)], **arguments})


def test_the_last_and_the_best_model_share_their_frozen_weights():
    model = {"base": np.float32([1, 2]), "shift": np.float32(0)}
    trainer = treadle.Trainer(
        model,
        optax.sgd(0.25),
        lambda m, x: (m["base"].sum() + m["shift"] - x) ** 2,
        plugins=[treadle.plugins.Freeze("base")],
        progress=False,
    )
    result = trainer.fit([np.float32([7])], [np.float32([5])], epochs=2)
    assert (result.best_model["shift"], result.model["shift"]) == (2, 3)
    assert result.best_model["base"] is result.model["base"]
