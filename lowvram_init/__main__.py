from lowvram_init.cli import main

raise SystemExit(main())
