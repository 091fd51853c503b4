"""On PYTHONPATH, this lets vLLM run as on a GPU: the V2 model runner, with async scheduling.

Triton's interpreter runs the runner's kernels. vLLM is changed as its modules load, since they
decide at import time whether Triton can be used.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


def allow_triton(module):
    module.HAS_TRITON = True


def forbid_triton(module):
    module.HAS_TRITON = False


def keep_scheduling_async(module):
    adapt_to_cpu = module.CpuPlatform.check_and_update_config

    def adapt(config):
        adapt_to_cpu(config)
        config.scheduler_config.async_scheduling = True

    module.CpuPlatform.check_and_update_config = staticmethod(adapt)


CHANGES = {
    "vllm.triton_utils.importing": allow_triton,
    "vllm.v1.sample.ops.topk_topp_sampler": forbid_triton,  # the interpreter fails on its kernel
    "vllm.platforms.cpu": keep_scheduling_async,
}


class ChangingLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        CHANGES[self.name](module)

    @classmethod
    def find_spec(cls, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in CHANGES else None
        if spec:
            spec.loader = cls(name, spec.origin)
        return spec


sys.meta_path.insert(0, ChangingLoader)
