"""The gRPC API stands alone: this client knows only what reflection tells it."""

import grpc
import numpy as np
import pytest
import safetensors.torch
import torch
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)


@pytest.fixture
def call(daemon):
    (address,) = [e.removeprefix("grpc://") for e in daemon.endpoints.values() if "grpc:" in e]
    with grpc.insecure_channel(address) as channel:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))

        def call(service, name, /, **fields):
            method = pool.FindServiceByName(service).methods_by_name[name]
            request = message_factory.GetMessageClass(method.input_type)
            reply = message_factory.GetMessageClass(method.output_type)
            stub = channel.unary_stream(
                f"/{service}/{name}", request.SerializeToString, reply.FromString
            )
            return list(stub(request(**fields)))

        yield call


def test_one_call_gives_f32_of_a_bf16_file_in_messages_of_the_default_size(call, root):
    weight = torch.randn(1500, 2000).bfloat16()
    safetensors.torch.save_file({"w": weight}, root / "m.safetensors")
    replies = call("tensord.v1.Tensord", "Get", checkpoint="m.safetensors", name="w", dtype="f32")
    assert (replies[0].dtype, list(replies[0].shape)) == ("f32", [1500, 2000])
    values = np.frombuffer(b"".join(reply.data for reply in replies), "<f4")
    assert np.array_equal(values, weight.float().numpy().ravel())


def test_an_error_has_a_status_and_a_cause(call):
    with pytest.raises(grpc.RpcError) as failure:
        call("tensord.v1.Tensord", "Get", checkpoint="absent", name="w")
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND
    assert ("tensord-error", "checkpoint_not_found") in failure.value.trailing_metadata()


def test_the_daemon_is_healthy(call):
    (reply,) = call("grpc.health.v1.Health", "Check")
    assert reply.status == reply.SERVING
