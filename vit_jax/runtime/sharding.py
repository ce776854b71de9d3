"""The device mesh, and the shardings of batches and training state.

Batches are sharded over all devices. State is sharded over the FSDP axis and replicated over the
other axis.
"""

import contextlib
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.errors import UserError

_REPLICA_AXIS, FSDP_AXIS = "copies", "fsdp"
_BATCH_AXES = (_REPLICA_AXIS, FSDP_AXIS)


def make_mesh(fsdp: int = 1, devices: list[Any] | None = None) -> Mesh:
    """Creates the device mesh. An FSDP group has adjacent devices, on one host if they fit.

    Args:
        fsdp: The number of devices that shard one replica of the state.
        devices: The devices to use. Defaults to the devices of all hosts.

    Returns:
        A mesh of shape (replica count, `fsdp`).
    """
    devices = devices or sorted(jax.devices(), key=lambda x: (x.process_index, x.id))
    if len(devices) % fsdp:
        raise UserError(f"fsdp={fsdp} does not divide the {len(devices)} device(s) available.")
    # `jax.make_mesh` would create Explicit axes, which require sharding annotations in models.
    return Mesh(np.array(devices).reshape(-1, fsdp), _BATCH_AXES)


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that replicates an array on every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits the batch axis over every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec(_BATCH_AXES))


def get_state_shardings(tree: Any, mesh: Mesh) -> Any:
    """Chooses FSDP shardings: each array's longest axis that is divisible by the FSDP size.

    Args:
        tree: A pytree of arrays or abstract arrays.
        mesh: The device mesh.

    Returns:
        A matching pytree of shardings. An array with no divisible axis is replicated.
    """
    shard_count = mesh.shape[FSDP_AXIS]

    def get_sharding(array: Any) -> NamedSharding:
        axes = [axis for axis, size in enumerate(array.shape) if size % shard_count == 0]
        if shard_count == 1 or not axes:
            return get_replicated_sharding(mesh)
        return NamedSharding(
            mesh, PartitionSpec(*[None] * max(axes, key=array.shape.__getitem__), FSDP_AXIS)
        )

    return jax.tree.map(get_sharding, tree)


def constrain_state_sharding(tree: Any, mesh: Mesh) -> Any:
    """Constrains traced arrays to their FSDP shardings.

    Args:
        tree: A pytree of arrays.
        mesh: The device mesh.

    Returns:
        The constrained arrays.
    """
    return jax.lax.with_sharding_constraint(tree, get_state_shardings(tree, mesh))


def get_abstract_state(tree: Any, mesh: Mesh) -> Any:
    """Creates abstract arrays that have their FSDP shardings.

    Args:
        tree: A pytree of arrays or abstract arrays.
        mesh: The device mesh.

    Returns:
        A matching pytree of `jax.ShapeDtypeStruct`.
    """

    def get_abstract_array(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(get_abstract_array, tree, get_state_shardings(tree, mesh))


def count_bytes_per_device(abstract_state: Any) -> int:
    """Computes the memory that sharded state occupies on one device.

    Args:
        abstract_state: A pytree of abstract arrays with shardings.

    Returns:
        The size in bytes.
    """
    leaves = jax.tree.leaves(abstract_state)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def shard_state(tree: Any, mesh: Mesh) -> Any:
    """Transfers state to the devices, so that each receives only its shard.

    Args:
        tree: A pytree of arrays. Every host must hold each array in full.
        mesh: The device mesh.

    Returns:
        The sharded global arrays.
    """

    def shard_array(array: Any, sharding: NamedSharding) -> jax.Array:
        if sharding.is_fully_addressable or getattr(array, "sharding", None) == sharding:
            return jax.device_put(array, sharding)
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    return jax.tree.map(shard_array, tree, get_state_shardings(tree, mesh))


def get_local_batch_indices(batch_size: int) -> range:
    """Computes which examples of each global batch this host loads.

    Args:
        batch_size: The global batch size.

    Returns:
        The indices into the global batch.
    """
    preceding_device_count = sum(
        device.process_index < jax.process_index() for device in jax.devices()
    )
    per_device_batch_size = batch_size // jax.device_count()
    return range(
        preceding_device_count * per_device_batch_size,
        (preceding_device_count + jax.local_device_count()) * per_device_batch_size,
    )


def shard_batch(local_batch: Any, mesh: Mesh) -> Any:
    """Assembles a sharded global batch from each host's examples.

    Args:
        local_batch: A pytree of this host's examples.
        mesh: The device mesh.

    Returns:
        The global arrays, sharded along the batch axis.
    """
    return jax.make_array_from_process_local_data(get_batch_sharding(mesh), local_batch)


def enable_activation_constraints(mesh: Mesh) -> contextlib.AbstractContextManager:
    """Enables `constrain_batch_sharding` while a function is traced.

    Args:
        mesh: The device mesh.

    Returns:
        A context manager, which does nothing if the FSDP axis has size 1.
    """
    if mesh.shape[FSDP_AXIS] == 1:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def constrain_batch_sharding(x: jax.Array) -> jax.Array:
    """Keeps activations sharded by batch, so that XLA all-gathers sharded weights instead.

    Args:
        x: Activations with a leading batch axis.

    Returns:
        `x`, constrained only within `enable_activation_constraints`.
    """
    if FSDP_AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(_BATCH_AXES))


def split_micro_batches(batch: Any, count: int, mesh: Mesh) -> Any:
    """Splits a batch into micro-batches, without moving examples between devices.

    Args:
        batch: A pytree of arrays with a leading batch axis.
        count: The number of micro-batches.
        mesh: The device mesh.

    Returns:
        The arrays, with a new leading axis of size `count`.
    """

    def split_array(array: jax.Array) -> jax.Array:
        strided = array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)
        return jax.lax.with_sharding_constraint(
            strided, NamedSharding(mesh, PartitionSpec(None, _BATCH_AXES))
        )

    return jax.tree.map(split_array, batch)
