from stackbisect.cli.main import main

raise SystemExit(main())
