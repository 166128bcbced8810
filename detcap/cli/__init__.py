"""What each `detcap` command does with the arguments that `detcap_cli` has parsed."""
