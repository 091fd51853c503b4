"""What each node does in a decoder that spans several.

With data parallelism, every node that begins a rank is a whole decoder to the gateways, with its
own staging area, and only the experts' work crosses between them. vLLM calls that hybrid load
balancing. Any other node only lends its workers to the one before it.
"""

from vllm import AsyncEngineArgs

from chiasm.runtime.errors import StartupError


def nodes_per_rank(args: AsyncEngineArgs) -> int:
    return int(max(1, args.nnodes // args.data_parallel_size))


def takes_requests(args: AsyncEngineArgs) -> bool:
    return bool(args.node_rank % nodes_per_rank(args) == 0)


def num_local_ranks(args: AsyncEngineArgs) -> int:
    """The number of data-parallel ranks to which this node's service sends requests."""
    if args.data_parallel_rank is not None:
        return 1
    return int(args.data_parallel_size_local or args.data_parallel_size)


def spread_ranks(args: AsyncEngineArgs, *, has_experts: bool) -> None:
    size, nodes = args.data_parallel_size, args.nnodes
    if args.data_parallel_backend != "mp":
        raise StartupError("--data-parallel-backend must be mp; for several nodes give --nnodes")
    if size == 1 or (nodes == 1 and num_local_ranks(args) == size):
        return
    if not has_experts:
        raise StartupError(
            "a model without experts gains nothing from data parallelism across nodes; "
            "run a decoder on each"
        )
    if nodes > 1:
        if size % nodes and nodes % size:
            raise StartupError(f"--data-parallel-size {size} cannot be spread over {nodes} nodes")
        args.data_parallel_size_local = args.data_parallel_size_local or max(1, size // nodes)
    # A rank on another node could not reach this one's staging area.
    if args.data_parallel_rank is None and not args.data_parallel_external_lb:
        args.data_parallel_hybrid_lb = takes_requests(args)
