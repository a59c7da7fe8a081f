from ternq_iree.cli import main

raise SystemExit(main())
