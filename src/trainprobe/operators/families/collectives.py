"""MindSpore's collectives, each named for its Transfer's pattern. `peer` counts in the group."""

from trainprobe.operators.entry import Op

COLLECTIVES = [
    Op("all_gather",
       mindspore="AllGather: input; "
                 "InnerCommAllGather: input group_size group; "
                 "DistCommAllGather DistCommAllGatherIntoTensor: output~ input group_size group "
                 "async_op"),
    Op("all_reduce",
       mindspore="AllReduce: input; "
                 "InnerCommAllReduce: input reduce_op group; "
                 "DistCommAllReduce: input! reduce_op group async_op"),
    Op("all_to_all", mindspore="AlltoAll: input; DistCommAllToAllVSingle: output~ input group"),
    Op("barrier", mindspore="Barrier: > _; DistCommBarrier: group async_op > _"),
    Op("broadcast",
       mindspore="Broadcast: input; DistCommBroadcast: input! peer own_rank group async_op"),
    Op("recv",
       mindspore="Receive: input?; "
                 "InnerCommIrecv: tag peer size group dtype; "
                 "DistCommIrecv: input~ tag peer group"),
    Op("reduce_scatter",
       mindspore="ReduceScatter: input; "
                 "InnerCommReduceScatter: input group_size reduce_op group; "
                 "DistCommReduceScatter DistCommReduceScatterTensor: output~ input group_size "
                 "reduce_op group async_op"),
    Op("send", mindspore="Send: input > _; InnerCommIsend DistCommIsend: input peer group tag > _"),
]  # fmt: skip
