"""From a model to outputs: the compiler, the cache, InferenceSession, and the report of what fused."""

from opweld.session.inference import InferenceSession

__all__ = ["InferenceSession"]  # pickles name the class by this path
