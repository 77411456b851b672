#!/bin/sh
# Has $OVERLAY_RUN, a released binary, store one of everything in the current directory: a tree for each case, and
# their state. read-state.sh then holds a later binary to it. The last case needs strace.
set -eu
export OVERLAY_RUN_STATE_DIR="$PWD/state"
run() { "$OVERLAY_RUN" --quiet "$@"; }

# A kept attempt of three runs, with every kind of change, a git commit and a hook that is held back.
mkdir kept && cd kept
git init --quiet --template= --initial-branch main
mkdir folder .git/hooks
seq 9 >edited && echo gone >deleted && echo inner >folder/inner && echo tool >tool
git add --all && git commit --quiet --message base
echo draft >draft
run --keep --name runs -- sh -ec 'sed -i s/1/one/ edited; rm deleted draft; yes large | head -c 300000 >large'
run --keep --name runs -- sh -ec 'mv folder moved; ln -s edited link; chmod +x tool; git commit -qm inside tool'
run --keep --name runs -- sh -ec 'echo third >third; ln third twin; echo "exit 1" >.git/hooks/pre-commit'
cd ..

# A kept attempt that was sandboxed, and hid a file.
mkdir sandboxed && cd sandboxed
echo secret >hidden
run --tree . --keep --name confined --sandbox --hide hidden -- sh -ec 'echo fixed >fixed; chmod u+s fixed'
cd ..

# Undo records: one that holds the only copy of a draft, one of a git commit, and one that was undone.
mkdir history && cd history
git init --quiet --template= --initial-branch main
echo one >file && git add file && git commit --quiet --message base
mkdir drafts && echo precious >drafts/draft
run --name removal -- rm -r drafts
run --name edit --git-commit second -- sh -c 'echo two >file'
run --name regretted -- touch regretted
run undo
cd ..

# A commit that was killed with one file swapped and one not.
mkdir interrupted && cd interrupted
echo old >a && echo old >b
run --tree . --keep --name cut -- sh -c 'echo new >a; echo new >b'
for call in $(seq 20); do
    strace -f -o /dev/null -e "inject=renameat2:signal=KILL:when=$call" "$OVERLAY_RUN" commit --tree . 2>/dev/null || :
    [ "$(cat a)" = "$(cat b)" ] || exit 0
    run recover --tree .
done
echo "write-state.sh: no kill left the commit half done" >&2
exit 1
