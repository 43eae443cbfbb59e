from sglang_lilicorr.cli import main

main()
