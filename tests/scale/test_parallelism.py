import itertools
import json
from dataclasses import dataclass

import jax
import pytest
from jax.sharding import PartitionSpec

from jaxlm.model.sharding import MeshConfig, imagined_mesh, make_mesh, parameter_shardings

KINDS = ["data", "fsdp", "tensor", "mixed"]


@pytest.fixture(scope="module")
def measured(start, reference):
    process = start("on_eight_devices.py", reference["run_dir"], devices=8)
    output, errors = process.communicate(timeout=900)
    assert process.returncode == 0, errors
    print(output, errors)
    return json.loads(output)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_parallelism_gives_one_devices_loss_and_gradients(measured, kind):
    assert measured[kind]["loss_error"] < 1e-5
    assert measured[kind]["gradient_error"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["data", "fsdp", "tensor"])
def test_a_device_does_little_more_than_its_share_of_the_arithmetic(measured, kind):
    assert measured[kind]["work_share"] < 0.2


@pytest.mark.slow
def test_full_sharding_holds_about_an_eighth_of_the_state_on_each_device(measured):
    assert measured["data"]["state_share"] == 1
    assert measured["planning"]["share"] == pytest.approx(1 / 8, rel=0.03)


@pytest.mark.slow
def test_a_dry_run_foretells_the_bytes_that_a_device_holds(measured):
    assert measured["planning"]["held"].items() <= measured["planning"]["forecast"].items()


@pytest.mark.slow
def test_quantised_and_offloaded_weights_are_split_and_give_one_devices_results(measured):
    quantised = measured["quantised"]
    assert quantised["gradient_error"] < 1e-5 and quantised["codes_share"] == 1 / 4
    assert quantised["offloaded_bits"] == pytest.approx(measured["using"]["bits"][0], rel=1e-5)


@pytest.mark.slow
def test_a_model_loads_sharded_and_decodes_and_scores_as_on_one_device(measured):
    using = measured["using"]
    assert using["weight_share"] == pytest.approx(1 / 4, rel=0.03)
    assert using["cache_share"] == 1 / 8
    assert using["ids"][0] == using["ids"][1]
    assert using["bits"][0] == pytest.approx(using["bits"][1], abs=1e-5)


def test_an_odd_axis_stays_whole_and_an_unknown_matrix_is_split_by_rows():
    shapes = {"embedding": (50257, 8), "experts": (4, 8, 8), "scale": (8,)}
    tree = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    placed = parameter_shardings(imagined_mesh(MeshConfig(fsdp=2, tensor=2)), tree)
    assert {name: each.spec for name, each in placed.items()} == {
        "embedding": PartitionSpec(None, "fsdp"),
        "experts": PartitionSpec("fsdp"),
        "scale": PartitionSpec(),
    }


@dataclass(frozen=True)
class Device:
    """What JAX reads of a real one to arrange a mesh."""

    id: int
    platform: str
    device_kind: str
    slice_index: int = 0
    coords: tuple = ()
    core_on_chip: int = 0


def test_gpus_of_two_machines_form_a_mesh_whose_inner_axes_stay_within_one():
    gpus = [Device(n, "gpu", "NVIDIA H100 80GB HBM3", slice_index=n // 8) for n in range(16)]
    copies = make_mesh(MeshConfig(fsdp=4, tensor=2), gpus).devices
    assert [{gpu.slice_index for gpu in copy.flat} for copy in copies] == [{0}, {1}]


@pytest.mark.parametrize(("kind", "sides"), [("TPU v6 lite", (4, 4, 1)), ("TPU v5", (4, 4, 4))])
def test_eightfold_sharding_fits_a_tpu_slice_with_no_side_of_eight(kind, sides):
    places = itertools.product(*map(range, sides))
    chips = [Device(n, "tpu", kind, coords=place) for n, place in enumerate(places)]
    mesh = make_mesh(MeshConfig(fsdp=8), chips)
    assert (mesh.devices.shape, set(mesh.devices.flat)) == ((len(chips) // 8, 8, 1), set(chips))


@pytest.mark.parametrize(
    ("mesh", "message"),
    [("tensor=16", "does not match the"), ("4", "like tensor=4"), ("tensr=2", "Did you mean tensor")],
)
def test_a_mesh_that_cannot_be_is_one_line(reference, cli, mesh, message):
    assert message in cli("generate", reference["run_dir"], "The", "--mesh", mesh)[0]
