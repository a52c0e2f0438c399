"""Horovod's learning-rate callbacks. The expected rates come from its documented formula."""

from types import SimpleNamespace

import numpy as np
import pytest

from readers.errors import DataprepError

pytestmark = pytest.mark.slow


def line(optimizer):
    import keras

    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(optimizer, "mse")
    return model


def rates_of_steps(make_callbacks, epochs, steps, stop=None):
    """Drive the callbacks as the first of four workers, with new ones from the step `stop` on."""
    import keras

    from trainer.training.listeners import Listeners

    model, rates = line(keras.optimizers.SGD(0.9)), []
    group = SimpleNamespace(size=4, rank=0, is_chief=True)
    for number in range(epochs * steps):
        epoch, step = divmod(number, steps)
        if number in (0, stop):
            listeners = Listeners(make_callbacks(), model, group, epochs=epochs, steps=steps)
            listeners.call("on_train_begin")
        if number == stop or not step:
            listeners.call("on_epoch_begin", epoch)
        listeners.call("on_train_batch_begin", step)
        rates.append(float(model.optimizer.learning_rate))
    return np.reshape(rates, (epochs, steps))


@pytest.mark.parametrize("stop", [None, 7, 52])
def test_the_rate_at_each_step_of_30_epochs_also_after_a_resume(stop):
    from trainer.callbacks import LearningRateScheduleCallback, LearningRateWarmupCallback

    def callbacks():
        return [
            LearningRateWarmupCallback(0.2),
            LearningRateScheduleCallback(0.2, 0.5, start_epoch=8, end_epoch=16),
            LearningRateScheduleCallback(0.2, lambda epoch: 1 / epoch, 16, 24),
            LearningRateScheduleCallback(0.2, lambda epoch: 0.1 / epoch, 26, staircase=False),
        ]

    rates = rates_of_steps(callbacks, 30, 3, stop)
    np.testing.assert_allclose(rates[:5].ravel(), np.linspace(0.06, 0.2, 15), rtol=1e-6)
    stairs = [0.2] * 3 + [0.1] * 8 + [0.2 / epoch for epoch in range(16, 24)] + [0.2 / 23] * 2
    np.testing.assert_allclose(rates[5:26], np.transpose([stairs] * 3), rtol=1e-6)
    np.testing.assert_allclose(rates[26:].ravel(), 0.02 / (np.arange(78, 90) / 3), rtol=1e-6)


@pytest.mark.parametrize("corrected", [True, False])
def test_momentum_is_corrected_by_the_ratio_of_the_rates(corrected):
    import keras

    from trainer.callbacks import LearningRateScheduleCallback

    rates, model = [0.1, 0.02, 0.05], line(keras.optimizers.SGD(0.1, momentum=0.9))
    callback = LearningRateScheduleCallback(1, rates.__getitem__, momentum_correction=corrected)
    model.fit(np.ones((1, 1)), np.zeros((1, 1)), epochs=3, verbose=0, callbacks=[callback])
    weight, velocity = 1, 0
    for before, rate in zip([0.1, *rates], rates, strict=False):
        velocity = 0.9 * (rate / before if corrected else 1) * velocity - rate * 2 * weight
        weight += velocity
    assert model.get_weights()[0].item() == pytest.approx(weight, rel=1e-5)


def test_momentum_that_cannot_be_corrected_is_refused():
    import keras

    from trainer.callbacks import LearningRateWarmupCallback
    from trainer.layers import Embedding
    from trainer.layers.rows import RowTrainer

    ids = keras.Input((), dtype="int64")
    rows = RowTrainer(keras.Model(ids, Embedding(1)(ids)), keras.optimizers.SGD(momentum=0.9))
    rows.check_callbacks([LearningRateWarmupCallback(0.1, momentum_correction=False)])
    with pytest.raises(DataprepError, match="momentum_correction=False"):
        rows.check_callbacks([LearningRateWarmupCallback(0.1)])
