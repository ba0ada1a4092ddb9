"""Flat batches of `Pack(multiple_of=)`, against megatron-core's own code for packed sequences."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import infeed

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = [{"input_ids": 100 * i + 1 + np.arange(2 + i * 7 % 90)} for i in range(60)]


def batches(multiple):
    policy = infeed.Pack(48, 3, oversize="split", multiple_of=multiple)
    return list(infeed.Loader(DATA, policy, collate=infeed.CausalLM(flat=True, shift=True), to="torch"))


@pytest.mark.parametrize("multiple", [1, 8])
def test_a_flat_batch_has_one_shape_and_every_token(multiple):
    found = batches(multiple)
    assert (
        len(
            {
                str({key: getattr(value, "shape", value) for key, value in one.items() if key != "num_items_in_batch"})
                for one in found
            }
        )
        == 1
    )
    tokens = torch.cat([batch["input_ids"][batch["input_ids"] > 0] for batch in found])
    assert sorted(tokens.tolist()) == np.concatenate([one["input_ids"] for one in DATA]).tolist()
    for batch in found:
        ids, labels, bounds = batch["input_ids"][0], batch["labels"][0], batch["cu_seq_lens_q"]
        assert (bounds[0], bounds[-1], (bounds % multiple).any()) == (0, 3 * 48, False)
        assert (labels[labels >= 0] == ids[labels >= 0] + 1).all()
        shown = str(infeed.show(batch | {"input_ids": (ids[None] > 0) * (97 + ids % 26)}, "bytes"))
        assert shown.count("Segment ") == (ids[bounds[:-1][bounds.diff() > 0]] > 0).sum()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_each_rank_gives_its_tokens_the_positions_that_the_batch_does(ranks):
    rope = pytest.importorskip("megatron.core.models.common.embeddings.rope_utils")
    for batch in batches(2 * ranks):
        bounds, positions = batch["cu_seq_lens_q"], batch["position_ids"][0]
        angles = (torch.arange(batch["max_length_q"]) / 100).view(-1, 1, 1, 1).expand(-1, 1, 1, 2)
        halves = [torch.arange(start, end).view(2 * ranks, -1) for start, end in bounds.unfold(0, 2, 1) if end > start]
        for rank in range(ranks):
            own = torch.cat([one[[rank, -1 - rank]].ravel() for one in halves])  # as Transformer Engine deals them
            group = SimpleNamespace(size=lambda: ranks, rank=lambda rank=rank: rank)
            unit = torch.tensor([1.0, 0.0]).expand(len(own), 1, 2)
            turned = rope._apply_rotary_pos_emb_thd(unit, bounds, angles, cp_group=group)
            is_real = batch["input_ids"][0, own] > 0
            torch.testing.assert_close((100 * turned[:, 0, 1].asin()).round().long()[is_real], positions[own][is_real])
