"""Tells from the call stack that a library wants an address only to compare it.

A patch cannot: these functions are imported by name all over, and one on their callers would hand
false addresses to code that follows them. Any other caller gets a true address, in a spill file.
"""

import sys

_LIBRARIES = ("safetensors", "huggingface_hub", "transformers", "diffusers", "accelerate", "peft")
# They use addresses to find tied weights, and never follow one.
_TIE_FINDERS = {
    *("storage_ptr", "storage_size", "get_torch_storage_size", "id_tensor_storage"),
    *("_end_ptr", "_is_complete", "_filter_shared_not_shared", "_find_disjoint", "_find_identical"),
    "_unload_and_optionally_merge",
}


def finds_ties() -> bool:
    """True if the calling method was called by a function that only compares addresses."""
    frame = sys._getframe(2)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return frame.f_code.co_name in _TIE_FINDERS and package in _LIBRARIES
