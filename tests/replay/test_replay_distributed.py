"""DDP and FSDP2, in a group of one process."""

import pytest
import torch
import torch.distributed as dist
from comparing import DEVICE, STEPS, Subject, assert_replayed, compare, events
from emulated_memory import POISON
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Stack, batch, gradients, loss_of, step, subject_of, train


@pytest.fixture(scope="module", autouse=True)
def group(tmp_path_factory):
    store = dist.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)
    backend = "gloo" if DEVICE == "cpu" else "nccl"
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class CheckpointedStack(Stack):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


CHECKPOINTED = Subject(lambda: nn.Sequential(CheckpointedStack(), CheckpointedStack()))
CHAIN = Subject(lambda: nn.Sequential(Stack(), Stack(), Stack()))
SHARDED = CHAIN.fresh()
ONE_STACK_IN_MB = 3 * 16 * 16 * 4 / 2**20


@pytest.mark.parametrize("gradient_as_bucket_view", [False, True])
def test_ddp_reduces_while_backward_goes_on(gradient_as_bucket_view):
    replays_at_reductions = []

    def reduce(state, bucket):
        replays_at_reductions.append(events["backward"])
        done = torch.futures.Future()
        done.set_result(bucket.buffer().mul_(0.5))
        return done

    def script(model):
        wrapped = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=ONE_STACK_IN_MB, gradient_as_bucket_view=gradient_as_bucket_view
        )
        wrapped.register_comm_hook(None, reduce)
        for _ in range(STEPS):
            replays_at_reductions.clear()
            out, grads = step(wrapped, batch())
            yield out, [each.clone() for each in grads.values()]

    assert_replayed(compare(CHAIN, script))
    first = replays_at_reductions[0]
    assert replays_at_reductions == [first, first + 1, first + 2]


def test_ddp_with_no_sync_and_an_unused_head():
    def forward(net, x):
        hidden = net.trunk(x)
        return net.used(hidden), net.unused(hidden).detach()

    def script(model):
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        for _ in range(4):
            wrapped.zero_grad()
            with wrapped.no_sync():
                loss_of(wrapped(batch())).backward()
            loss_of(wrapped(batch())).backward()
            yield gradients(model)

    assert_replayed(compare(subject_of(forward, "trunk", "used", "unused"), script))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from torch 2.6 on")
@pytest.mark.parametrize(
    ("reshard_after_forward", "is_checkpointed"), [(True, False), (False, False), (True, True)]
)
def test_fsdp2(monkeypatch, reshard_after_forward, is_checkpointed):
    from torch.distributed.fsdp import fully_shard

    if DEVICE == "cpu":  # A GPU's allocator hands the same block out again, and the host's may not.
        free = "torch.distributed.fsdp._fully_shard._fsdp_param.free_storage"
        monkeypatch.setattr(free, lambda tensor: tensor.untyped_storage().fill_(POISON))
    mesh = dist.init_device_mesh(DEVICE, (1,))

    def script(model):
        for part in (*model, model):
            fully_shard(part, mesh=mesh, reshard_after_forward=reshard_after_forward)
        for out, grads in train(model, steps=12):
            # Tensors that piled up on a GPU would move the gathered weights at every step.
            yield out.detach().cpu(), [each.to_local().cpu() for each in grads.values()]

    counts = compare(CHECKPOINTED if is_checkpointed else SHARDED, script)
    if not is_checkpointed:
        assert counts["forward"] == counts["backward"] > 1
    elif torch.__version__ >= "2.8":
        # On a GPU the weights are gathered to several addresses, which each pass must see repeat.
        assert min(counts["forward"], counts["backward"]) > 1
        assert DEVICE != "cpu" or counts["backward"] == 2 * counts["forward"]
