"""Infers the memory layout of a tensor from its producer and consumers."""

from opweld import Value

CHANNELS_LAST_OPS = ("Conv", "FusedConv")  # these produce and prefer the channels-last layout


def has_convolution_consumer(value: Value) -> bool:
    return any(user.op in CHANNELS_LAST_OPS for user in value.users)
