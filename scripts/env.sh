# Sourced by the other scripts. `use_environment EXTRAS` sets PYTHON to an interpreter that has nbkern's dependencies:
# the caller's if PYTHON is set already, and otherwise that of .venv, made or updated as needed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

use_environment() {
  [ -z "${PYTHON:-}" ] || return 0
  local cuda=cu13 venv="$root/.venv" python="python$(<"$root/.python-version")"
  if [[ $(nvidia-smi 2>/dev/null) == *"CUDA Version: 12."* ]]; then cuda=cu12; fi
  local stamp="$venv/installed-$cuda-$1"
  PYTHON="$venv/bin/python"
  unset PYTHONDONTWRITEBYTECODE # few of the installed modules are ever imported, so each is compiled when it is
  [ -e "$venv/bin/$python" ] || (cd "$root" && "$python" -m venv --clear "$venv") # pyenv chooses by the folder
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Installing nbkern[$cuda,$1] into $venv" >&2
    "$PYTHON" -m pip install --quiet --no-compile --editable "$root[$cuda,$1]"
    cp "$root/pyproject.toml" "$stamp"
  fi
}
