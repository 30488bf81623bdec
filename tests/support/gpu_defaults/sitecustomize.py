"""Lets vLLM's CPU build take a GPU's code paths, in each process that has this folder on its PYTHONPATH.

It keeps --async-scheduling on. With TRITON_INTERPRET=1 it also admits Triton, which the V2 runner needs.
"""

import importlib.machinery
import os
import sys


def keep_async_scheduling(module):
    check = module.CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls, config):
        asked = config.scheduler_config.async_scheduling
        check(cls, config)
        config.scheduler_config.async_scheduling = asked

    module.CpuPlatform.check_and_update_config = classmethod(check_and_update_config)


def admit_triton(module):
    module.HAS_TRITON = os.environ.get("TRITON_INTERPRET") == "1"


def cut_top_k_in_torch(module):
    module.HAS_TRITON = False  # the interpreter cannot run that one kernel, whose loop index must be a tensor


PATCHES = {
    "vllm.platforms.cpu": keep_async_scheduling,
    "vllm.triton_utils.importing": admit_triton,
    "vllm.v1.sample.ops.topk_topp_sampler": cut_top_k_in_torch,
}


class PatchingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            PATCHES[name](module)

        spec.loader.exec_module = load_and_patch
        return spec


sys.meta_path.insert(0, PatchingFinder)
