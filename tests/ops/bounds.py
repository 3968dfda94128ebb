"""Holds every load and store of Triton's interpreter to the memory that the kernel was given.

On a GPU a stray access seldom faults, since torch hands out parts of large blocks.
"""

import contextlib
from unittest import mock

import numpy as np


@contextlib.contextmanager
def checked_accesses():
    from triton.runtime.interpreter import InterpreterBuilder

    from fastforget.ops.gpu.launch import Launch

    storages, launch = [], Launch.__call__

    def noting(self, tensors, *floats):
        storages[:] = [x.untyped_storage() for x in tensors if x is not None]
        launch(self, tensors, *floats)

    def checking(access, place_of_mask):
        def checked(self, pointers, *rest):
            addresses, mask = np.broadcast_arrays(pointers.data, rest[place_of_mask].data)
            stray = addresses[mask.astype(bool)]
            for storage in storages:
                start = storage.data_ptr()
                stray = stray[(stray < start) | (stray >= start + storage.nbytes())]
            assert not stray.size, f"{access.__name__} is out of bounds"
            return access(self, pointers, *rest)

        return checked

    accesses = {
        name: checking(getattr(InterpreterBuilder, name), place)
        for name, place in (("create_masked_load", 0), ("create_masked_store", 1))
    }
    with (
        mock.patch.object(Launch, "__call__", noting),
        mock.patch.multiple(InterpreterBuilder, **accesses),
    ):
        yield
