#!/bin/sh
# Checks that $OVERLAY_RUN can use all that write-state.sh stored in the current directory. It uses that state up.
set -eu
export OVERLAY_RUN_STATE_DIR="$PWD/state"
run() { "$OVERLAY_RUN" --quiet "$@"; }

# expect TEXT SCRIPT: SCRIPT prints TEXT, on one line or several.
expect() {
    found=$(eval "$2" | xargs)
    [ "$found" = "$1" ] || { echo "in ${PWD##*/}, '$2' printed '$found', not '$1'" >&2 && exit 1; }
}

cd kept
expect 3 'run status runs --json | grep -c "\"id\": \"builder\""'
expect '-1 +one' 'run diff runs -- edited | grep "^[-+][^-+]"'
run --keep --name runs -- sh -ec 'test third -ef twin; test -f moved/inner; test ! -e draft; touch fourth'
run rollback --to 3 runs
sed -i s/9/nine/ edited
run commit runs 2>/dev/null && echo "the outside edit was no conflict" >&2 && exit 1
run commit --merge runs
expect 'edited large link moved third tool twin' ls
expect 'one 2 3 4 5 6 7 8 nine inner third' 'cat link moved/inner twin'
expect '50000 large' 'uniq -c large'
expect '755 1 644 2' 'stat -c "%a %h" tool third'
expect 'inside base' 'git log --format=%s; git fsck --no-dangling 2>&1; ls .git/hooks'
run undo
expect 'deleted draft edited folder tool base' 'ls; git log --format=%s'

cd ../sandboxed
run --tree . --keep --name confined -- sh -ec 'test ! -e hidden; grep -q "NoNewPrivs:.1" /proc/self/status'
run commit --tree . confined
expect 'fixed secret 644' 'cat fixed hidden; stat -c %a fixed'

cd ../history
expect 'regretted regretted edit removal' 'run log --json | sed -n "s/.*\"attempt\": \"\(.*\)\",/\1/p"'
run undo @4
run undo edit
run undo removal
expect 'one precious base' 'cat file drafts/draft regretted; git log --format=%s; git fsck --no-dangling 2>&1'

cd ../interrupted
expect 'new old' 'sort a b'
run recover --tree .
expect 'old old' 'cat a b'
run commit --tree . cut
expect 'new new' 'cat a b'
