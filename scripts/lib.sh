# shellcheck shell=bash
# What the scripts share: where things are kept, and how missing tools are installed.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${MOUNTWARDEN_BUILD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/mountwarden}
target_dir=${CARGO_TARGET_DIR:-$repo/target}
musl=x86_64-unknown-linux-musl
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$repo/Cargo.toml")
export repo target_dir musl version
export PATH="$cache/bin:$PATH:/usr/sbin:/sbin"
mkdir -p "$cache/bin"

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# need_packages PACKAGE...: installs the Debian or Ubuntu packages that are missing.
need_packages() {
  local package missing=()
  for package; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  say "installing ${missing[*]}"
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# need_tool NAME: puts a program that Debian lacks, or has too old, in $cache/bin. It comes from
# conda-forge where micromamba is installed, and is otherwise built with Go, which takes minutes.
need_tool() {
  local name=$1 package=$1 release module=''
  case $name in
    buf) release=1.66.0 module=github.com/bufbuild/buf/cmd/buf ;;
    etcd) release=3.4.16 ;;
    grpcurl) release=1.9.3 module=github.com/fullstorydev/grpcurl/cmd/grpcurl ;;
    helm) release=4.2.0 package=kubernetes-helm module=helm.sh/helm/v4/cmd/helm ;;
    kube-*) release=1.34.3 package=kubernetes-server ;;
    kubectl) release=1.34.3 package=kubernetes-client ;;
    kubelet) release=1.34.3 package=kubernetes-node ;;
    rclone) release=1.73.3 module=github.com/rclone/rclone ;;
    *) die "no recipe for $name" ;;
  esac
  local prefix=$cache/tools/$package-$release
  if [ ! -x "$prefix/bin/$name" ]; then
    say "installing $name $release"
    if ! { command -v micromamba >/dev/null && micromamba create -q -y -p "$prefix" -c conda-forge "$package=$release" >&2; }; then
      [ -n "$module" ] || die "$name comes from conda-forge; install micromamba"
      command -v go >/dev/null || die "$name needs micromamba or Go; install either one"
      CGO_ENABLED=0 GOBIN=$prefix/bin go install "$module@v$release"
    fi
  fi
  ln -sf "$prefix/bin/$name" "$cache/bin/$name"
}
