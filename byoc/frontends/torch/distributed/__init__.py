"""The collectives of `torch.distributed`, which DTensor also calls, on channels of ours."""
