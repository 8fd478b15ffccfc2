from lowvram_init.cli.main import main

raise SystemExit(main())
