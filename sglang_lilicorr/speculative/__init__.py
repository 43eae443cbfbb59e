"""LILICORR's decode step. Start with `step`. It sees SGLang only through `interfaces`."""
