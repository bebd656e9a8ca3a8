"""`quantize.convert` of PyTorch's own objects. `test_pytorch_models.py` runs this in the Python that has PyTorch."""

import copy

import models
import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from torch.utils.data import DataLoader, TensorDataset

import quantize

IMAGES = models.w(42, 3, 1, 1) + models.w(42, 3, 16, 16) / 4


@pytest.fixture
def module():
    torch.manual_seed(0)
    return models.lively(models.small_classifier(), IMAGES).eval()


def decibels(expected, result, key=None, **inputs):
    runner = Interpreter(model_content=result.model).get_signature_runner(key)
    (actual,) = runner(**{name: tensor.numpy() for name, tensor in inputs.items()}).values()
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    return 10 * np.log10(np.sum(expected**2) / max(np.sum((expected - actual) ** 2), 1e-30))


def test_a_loader_gives_the_example_the_samples_and_the_labels(module):
    classes = module(IMAGES).argmax(1)
    classes[:21] = (classes[:21] + 1) % 5
    loader = DataLoader(TensorDataset(IMAGES, classes), batch_size=8)
    result = quantize.convert(module, data=loader, validation=loader)
    assert result.report.converted.inputs["input"].shape == [1, 3, 16, 16]
    assert result.report.outputs["output_0"].source_accuracy == 0.5
    assert decibels(module(IMAGES[:1]), result, input=IMAGES[:1]) > 30


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(IMAGES.clone().requires_grad_(), id="a tensor with gradients"),
        pytest.param(IMAGES.numpy().astype(np.float64), id="an array of doubles"),
        pytest.param(list(IMAGES), id="a list of samples"),
        pytest.param(list(IMAGES.split(1)), id="a list of batches"),
        pytest.param(TensorDataset(IMAGES), id="a data set"),
        pytest.param(DataLoader(IMAGES, batch_size=5), id="a loader of tensors"),
        pytest.param({"input": IMAGES}, id="a dict"),
        pytest.param(lambda: (image for image in IMAGES), id="a generator of samples"),
    ],
)
def test_each_form_of_samples_gives_the_same_model(module, data):
    program = torch.export.export(module, (IMAGES[:1],))
    expected = quantize.convert(program, data=IMAGES.numpy(), strip_traces=True, effort="fast").model
    assert quantize.convert(module, data=data, strip_traces=True, effort="fast").model == expected


def test_a_module_in_training_is_converted_as_in_evaluation_and_left_as_it_was(module):
    expected = module(IMAGES[:1])
    module.train()[3].eval()
    modes, state = [part.training for part in module.modules()], copy.deepcopy(module.state_dict())
    assert decibels(expected, quantize.convert(module, data=IMAGES, scheme="float32"), input=IMAGES[:1]) > 90
    assert [part.training for part in module.modules()] == modes
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())


def test_a_shape_stands_in_for_samples(module):
    result = quantize.convert(module, input={"input": [2, 3, 16, 16]}, scheme="float32")
    assert decibels(module(IMAGES[:2]), result, input=IMAGES[:2]) > 90
    with pytest.raises(quantize.DataError, match="needs an example"):
        quantize.convert(module, scheme="float32")


def test_sizes_are_exported_open_as_the_options_need(module):
    other = IMAGES[:3, :, :11]
    resizable = quantize.convert(module, data=IMAGES, resizable=["batch", "input:2"])
    assert decibels(module(other), resizable, input=other) > 30
    sized = quantize.convert(module, data=IMAGES, size={"batch": [1, 4]})
    assert decibels(module(IMAGES[:4]), sized, "size_4", input=IMAGES[:4]) > 30


def test_a_module_that_branches_on_an_open_size_is_refused():
    padding = models.With(lambda x: torch.nn.functional.pad(x, (0, 1)) if x.shape[1] % 2 else x * 1)
    with pytest.raises(quantize.ModelError, match="x:1 cannot stay open: at 9, forward differs"):
        quantize.convert(padding, data=torch.rand(4, 8), scheme="float32", resizable="x:1")


def test_the_longest_batch_of_a_loader_gives_the_open_size():
    batches = DataLoader([models.w(4, length) for length in (4, 64, 32)], batch_size=None)
    with pytest.warns(quantize.QuantizeWarning, match="repeated to fit"):
        result = quantize.convert(models.With(lambda x: x * 3), data=batches, resizable="x:1")
    assert result.report.converted.inputs["x"].shape == [1, 64]


def test_a_language_model_gives_no_cache():
    import transformers

    model, ids = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=24)).eval(), torch.randint(99, (4, 7))
    result = quantize.convert(model, data={"input_ids": ids}, scheme="float32")
    assert decibels(model(ids[:1]).last_hidden_state, result, input_ids=ids[:1]) > 90


def test_a_loader_of_dicts_feeds_forward_by_name():
    torch.manual_seed(0)
    text, ids = models.Text("bert").eval(), torch.randint(1, 100, (16, 12))
    rows = [{"attention_mask": torch.ones_like(row), "input_ids": row, "labels": 1} for row in ids]
    result = quantize.convert(text, data=DataLoader(rows, batch_size=4), scheme="dynamic", resizable="input_ids:1")
    given = {"input_ids": ids[:1, :7], "attention_mask": torch.ones(1, 7, dtype=torch.long)}
    assert decibels(text(**given)["hidden"], result, **given) > 30


def test_the_other_functions_take_a_module_too(module):
    outputs = quantize.run(module, IMAGES[:3])["output_0"]
    np.testing.assert_allclose(outputs.reshape(3, 5), module(IMAGES[:3]).detach(), atol=1e-5)
    converted = quantize.convert(module, stats=quantize.calibrate(module, IMAGES), input={"input": [1, 3, 16, 16]})
    assert quantize.compare(module, converted, IMAGES).outputs["output_0"].sqnr > 30


def test_what_cannot_be_exported_is_refused_with_the_cause(module):
    with pytest.raises(quantize.ModelError, match=r"cannot follow the module on the first sample \(input \[1, 4, 16"):
        quantize.convert(module, data=torch.rand(8, 4, 16, 16))
    with pytest.raises(quantize.ModelError, match="TorchScript"):
        quantize.convert(torch.jit.trace(module, IMAGES[:1]), data=IMAGES)
