from probeshift.cli.app import main

main()
