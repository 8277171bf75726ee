#!/bin/sh
# Cargo calls this in place of rustc, so that the image depends on no path of the machine that builds it.
#
# Remapping paths is not enough. Cargo hashes the absolute path of each package outside the workspace into
# `-C metadata`, which names the symbols and so orders the code. Here the package's name and version do that.
set -eu

case " $* " in
*" --target "*) ;;
*) exec "$@" ;;
esac
[ -n "${CARGO_MANIFEST_DIR:-}" ] || exec "$@"

package="$CARGO_PKG_NAME-$CARGO_PKG_VERSION"
# The standard library may use the same version of a crate as the application does.
case " $* " in
*force-unstable-if-unmarked*) package="std/$package" ;;
esac

for argument do
    shift
    case $argument in
    metadata=*) argument="metadata=$package" ;;
    esac
    set -- "$@" "$argument"
done
exec "$@" \
    "--remap-path-prefix=$PWD=/$package" \
    "--remap-path-prefix=$CARGO_MANIFEST_DIR=/$package" \
    "--remap-path-prefix=$PACER_RUST_LIBRARY=/std" \
    "--remap-path-prefix=${OUT_DIR:-/out}=/out"
