# shellcheck shell=bash
# Completion for tensord and tensorctl. The flags and commands are read from --help, and the
# checkpoints and tensors are asked of the daemon.

# _tensord_offer: of the lines on standard input, those that start as the current word does.
# compgen would expand them, and a tensor's name is anybody's text.
_tensord_offer() {
  local line
  while IFS= read -r line; do
    [[ $line != "${COMP_WORDS[COMP_CWORD]}"* ]] || COMPREPLY+=("$(printf %q "$line")")
  done
}

# _tensord_flag FLAG HELP: what HELP says that the flag takes, such as FILE. Empty for a switch.
_tensord_flag() {
  awk -v flag="$1" '$1 ~ /^-/ && index("," $1 ",", "," flag ",") && $2 !~ /[a-z]/ { print $2 }' <<<"$2"
}

# _tensord_flags HELP: completes a flag or its value, and fails if the word is neither.
_tensord_flags() {
  case $(_tensord_flag "${COMP_WORDS[COMP_CWORD - 1]}" "$1") in
    '') [[ ${COMP_WORDS[COMP_CWORD]} == -* ]] &&
      _tensord_offer < <(awk '$1 ~ /^-/ { sub(/.*,/, "", $1); print $1 }' <<<"$1") ;;
    D) _tensord_offer < <(printf '%s\n' f32 f16 bf16) ;;
    LEVEL) _tensord_offer < <(printf '%s\n' debug info warn error) ;;
    FORMAT) _tensord_offer < <(printf '%s\n' text json) ;;
  esac
}

_tensord() {
  COMPREPLY=()
  _tensord_flags "$("$1" --help)" || true
}

_tensorctl() {
  COMPREPLY=()
  local help words=() given=() connection=(--timeout 1) i
  help=$("$1" --help)
  # COMP_WORDS has an endpoint split at its colons.
  read -ra words <<<"${COMP_LINE:0:COMP_POINT}."
  for ((i = 1; i < ${#words[@]} - 1; i++)); do
    case ${words[i]} in
      --endpoint | --token-file | --tls-*) connection+=("${words[@]:i++:2}") ;;
      -*) [[ -z $(_tensord_flag "${words[i]}" "$help") ]] || ((i++)) ;;
      *)
        given+=("${words[i]}")
        ((${#given[@]} > 1)) || help+=$'\n'$("$1" "${words[i]}" --help 2>/dev/null)
        ;;
    esac
  done
  _tensord_flags "$help" && return

  if ((${#given[@]} == 0)); then
    _tensord_offer < <(sed -n '/^Subcommands:/I,/^$/ s/^  \([a-z]\+\) .*/\1/p' <<<"$help")
  elif ((${#given[@]} == 1)) && [[ $help == *'  CKPT '* ]]; then
    _tensord_offer < <("$1" "${connection[@]}" ls 2>/dev/null)
  elif ((${#given[@]} == 2)) && [[ ${given[0]} == get || ${given[0]} == ls ]]; then
    _tensord_offer < <("$1" "${connection[@]}" ls "${given[1]}" 2>/dev/null | sed '1d; /  /!d; s/  .*//')
  fi
}

complete -o default -F _tensord tensord
complete -o default -F _tensorctl tensorctl
