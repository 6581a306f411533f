from fusion_passes.cli import main

raise SystemExit(main())
