"""Each way in which torch writes a distributed checkpoint gives the weights, or is refused."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint import CheckpointError
from backendmap.integrations.transformers import from_pretrained
from backendmap.parallel import parallelize
from tests.checkpoint.test_formats import cli
from tests.support import models, saved
from tests.support.folders import EXACT
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_cpu_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SAFETENSORS = {"serialization_format": SerializationFormat.SAFETENSORS}
# By name: the options of the writer, and those of save.
VARIANTS = {
    "no collectives": ({}, {"use_collectives": False}),
    "safetensors": (SAFETENSORS, {}),
    "safetensors without collectives": (SAFETENSORS, {"use_collectives": False}),
    "safetensors by item": ({**SAFETENSORS, "single_file_per_rank": False}, {}),
    "threads": ({"thread_count": 3}, {}),
    "a file for each item": ({"single_file_per_rank": False}, {}),
}


def weights():
    """Return full tensors, and the same with some sharded. One is shorter than the ranks."""
    torch.manual_seed(0)
    full = {
        "rows": torch.rand(7, 3),
        "columns": torch.rand(2, 5).bfloat16(),
        "few": torch.rand(1, 4),
    }
    mesh = init_device_mesh("cpu", (bm.world_size(),))
    sharded = {k: distribute_tensor(t, mesh, [Shard(int(k == "columns"))]) for k, t in full.items()}
    whole = {"whole": torch.rand(3), "count": torch.tensor(4.0)}
    return full | whole, sharded | whole


def converted(folder):
    target = folder.with_name(f"{folder.name}-{bm.rank()}")
    cli("convert", folder, target)
    return checkpoint.read(target)


def refusal(folder):
    return cli("convert", folder, folder.with_name(f"refused-{bm.rank()}"), fails=True)


@on_cpu_ranks("hf", 3)
@pytest.mark.parametrize("variant", [*VARIANTS, "asynchronous"])
def test_a_variant_gives_the_weights(tmp_path, variant):
    full, sharded = weights()
    state = {"model": sharded, "step": 5}
    if variant in VARIANTS:
        writer = dcp.FileSystemWriter(tmp_path / "a", **VARIANTS[variant][0])
        dcp.save(state, storage_writer=writer, **VARIANTS[variant][1])
    else:
        dcp.async_save(state, checkpoint_id=tmp_path / "a").result()
    found = converted(tmp_path / "a")
    assert_close(dict(found), full, **EXACT)
    assert found.extra == {"step": 5}


@on_cpu_ranks("hf", 3)
def test_ranks_that_save_alone_must_all_be_there_and_agree(tmp_path):
    own = {"weight": torch.full((2,), float(bm.rank()))}
    dcp.save(own, checkpoint_id=tmp_path / "a", use_collectives=False)
    assert "different values of 'weight'" in refusal(tmp_path / "a")
    assert_close(dict(converted(tmp_path / f"a/__{bm.rank()}.metadata")), own)
    dcp.save(weights()[1], checkpoint_id=(folder := tmp_path / "b"), use_collectives=False)
    saved.on_first_rank((folder / "__2.metadata").unlink)
    assert "A rank's files are missing" in refusal(folder)
    saved.on_first_rank((folder / "__0.metadata").unlink)
    assert "__0.metadata is missing" in refusal(folder)
    saved.on_first_rank(lambda: shutil.copy(folder / "__1.metadata", folder / ".metadata"))
    assert "with and without use_collectives" in refusal(folder)


@on_cpu_ranks("hf", 3)
@pytest.mark.parametrize("consolidated", [False, True])
def test_the_writer_for_hugging_face_gives_the_weights(tmp_path, consolidated):
    full, sharded = weights()
    if consolidated:
        del full["count"], sharded["count"]  # torch's consolidation writes a scalar as zero.
    writer = dcp.HuggingFaceStorageWriter(
        str(tmp_path),
        {key: 1 + number % 2 for number, key in enumerate(full)},
        save_distributed=True,
        enable_consolidation=consolidated,
    )
    dcp.save(sharded, storage_writer=writer)
    assert_close(dict(checkpoint.read(tmp_path)), full, **EXACT)
    folder = tmp_path / "sharded" if consolidated else tmp_path
    assert_close(dict(checkpoint.read(folder)), full, **EXACT)
    with pytest.raises(CheckpointError, match="one rank's shards"):
        checkpoint.read(first := min(folder.glob("shard-*")))
    saved.on_first_rank(first.unlink)
    with pytest.raises(CheckpointError, match="A rank's file is missing"):
        checkpoint.read(folder)


@on_cpu_ranks("hf", 3)
def test_files_that_the_ranks_wrote_over_each_other_are_refused(tmp_path):
    sharded = {"rows": weights()[1]["rows"]}
    dcp.save(sharded, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    # Writes that interleave leave no safetensors file at all.
    with pytest.raises(CheckpointError, match=r"save_distributed=True|corrupt|truncated"):
        checkpoint.read(tmp_path)


@on_cpu_ranks("hf", 3)
def test_a_model_loads_from_the_files_of_its_ranks(tmp_path):
    source = models.transformer("llama")
    state = get_model_state_dict(parallelize(models.transformer("llama"), dp=3))
    del state["lm_head.weight"]  # The writer takes no ties.
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
    dcp.save(state, storage_writer=writer)
    checkpoint.load(
        tmp_path, model := parallelize(saved.scrambled(models.transformer("llama")), tp=3)
    )
    assert_same_state(model, source, **EXACT)
    if hasattr(transformers.modeling_utils, "get_distributed_checkpoint_dir"):
        saved.on_first_rank(lambda: source.config.save_pretrained(tmp_path))
        assert_same_state(
            from_pretrained(tmp_path, model_class=type(source), tp=3), source, **EXACT
        )


def test_the_file_that_from_pretrained_reads_goes_before_those_of_ranks(tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
    dcp.save({"weight": torch.zeros(3)}, storage_writer=writer, no_dist=True)
    save_file({"weight": torch.ones(3)}, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=r"not the shard-\* files"):
        assert checkpoint.read(tmp_path)["weight"].equal(torch.ones(3))


def test_the_writer_for_hugging_face_takes_only_tensors(tmp_path):
    state = {"weight": torch.rand(3)}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "a")))
    assert_close(dict(checkpoint.read(tmp_path / "a")), state, **EXACT)
    dcp.save(state | {"step": 1}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "b")))
    with pytest.raises(CheckpointError, match="other values than tensors"):
        checkpoint.read(tmp_path / "b")


class Unchanged(StreamTransformExtension):
    @staticmethod
    def registry_name():
        return "stream.unchanged"

    @staticmethod
    def from_descriptor(version):
        return Unchanged()

    def get_descriptor(self):
        return "stream.unchanged/1"

    def transform_to(self, output):
        return output

    transform_from = transform_to


def test_an_extension_is_refused_by_its_name(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path / "a", _extensions=[Unchanged()])
    dcp.save({"weight": torch.rand(3)}, storage_writer=writer)
    assert "the extension 'stream.unchanged/1'" in refusal(tmp_path / "a")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_inspect_takes_each_folder_that_convert_does(tmp_path):
    state = {"weight": torch.ones(2, 3)}
    dcp.save(state, checkpoint_id=tmp_path / "alone")
    (tmp_path / "alone/.metadata").rename(tmp_path / "alone/__0.metadata")
    (tmp_path / "old").mkdir()
    torch.save(state, tmp_path / "old/pytorch_model.bin")
    for name in ("alone", "alone/__0.metadata", "old"):
        assert "1 weights, 6 elements" in cli("inspect", tmp_path / name)
