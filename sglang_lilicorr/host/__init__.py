"""This is the only package that imports SGLang. It implements the protocols of `interfaces`.

`hooks` is where a launch enters it, and `patches` lists everything that we change in SGLang.
"""
