# shellcheck shell=bash
# What the scripts share: where things are kept, and how missing tools are installed.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${MOUNTWARDEN_BUILD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/mountwarden}
target_dir=${CARGO_TARGET_DIR:-$repo/target}
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$repo/Cargo.toml")
rclone_release=1.73.3
# The latest release, whose programs and stored files must keep working.
released=9d6f908
export repo target_dir version released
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
  {
    flock 9
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
  } >&2 9>"$cache/apt.lock"
}

# need_tool NAME: puts a program that Debian lacks, or has too old, in $cache/bin. It comes from
# conda-forge where micromamba is installed, and is otherwise built with Go, which takes minutes.
need_tool() {
  local name=$1 package=$1 release module=''
  case $name in
    buf) release=1.66.0 module=github.com/bufbuild/buf/cmd/buf ;;
    crane) release=0.21.6 module=github.com/google/go-containerregistry/cmd/crane ;;
    etcd) release=3.4.16 ;;
    grpcurl) release=1.9.3 module=github.com/fullstorydev/grpcurl/cmd/grpcurl ;;
    helm) release=4.2.0 package=kubernetes-helm module=helm.sh/helm/v4/cmd/helm ;;
    kube-*) release=1.34.3 package=kubernetes-server ;;
    kubectl) release=1.34.3 package=kubernetes-client ;;
    kubelet) release=1.34.3 package=kubernetes-node ;;
    rclone) release=$rclone_release module=github.com/rclone/rclone ;;
    talosctl) release=1.12.6 ;;
    weed) release=4.18 package=seaweedfs ;;
    *) die "no recipe for $name" ;;
  esac
  local prefix=$cache/tools/$package-$release
  # Two scripts may be installing at once.
  if flock 9 && [ ! -x "$prefix/bin/$name" ]; then
    say "installing $name $release"
    if ! { command -v micromamba >/dev/null && micromamba create -q -y -p "$prefix" -c conda-forge "$package=$release" >&2; }; then
      [ -n "$module" ] || die "$name comes from conda-forge; install micromamba"
      command -v go >/dev/null || die "$name needs micromamba or Go; install either one"
      CGO_ENABLED=0 GOBIN=$prefix/bin go install "$module@v$release"
    fi
  fi 9>"$cache/tools.lock"
  ln -sf "$prefix/bin/$name" "$cache/bin/$name"
}

# debian_name ARCH: what Debian, Go and OCI images call x86_64 or aarch64.
debian_name() {
  case $1 in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) die "the architecture $1 is not x86_64 or aarch64" ;;
  esac
}

# [debian_suite=NAME] need_files ARCH PACKAGE...: unpacks Debian packages with all that they need, and prints the
# folder. None of them is run, so any architecture will do. The file `sources` there names their versions.
need_files() {
  local arch folder draft link suite=${debian_suite:-bookworm}
  arch=$(debian_name "$1") || exit
  shift
  folder=$cache/debian-$suite-$arch-$(echo "$*" | sha256sum | cut -c1-12) draft=$folder.draft
  if [ ! -e "$folder" ]; then
    need_packages mmdebstrap debian-archive-keyring
    say "unpacking $* for $arch"
    as_root rm -rf --one-file-system "$draft"
    # shellcheck disable=SC2016 # mmdebstrap's shell expands the hook
    as_root unshare --mount mmdebstrap --quiet --variant=extract --architectures="$arch" --include="$*" \
      --extract-hook='for deb in "$1"/var/cache/apt/archives/*.deb; do
        dpkg-deb --show --showformat="\${Package} \${source:Package} \${source:Version}\n" "$deb"
      done >"$1/sources"' "$suite" "$draft" >&2 || die "cannot unpack $*"
    as_root chown -R "$(id -u)" "$draft"
    # No link may lead to this machine's own files.
    find "$draft" -lname '/*' | while read -r link; do
      ln -sfn "$(realpath -ms --relative-to "${link%/*}" "$draft$(readlink "$link")")" "$link"
    done
    mv -T "$draft" "$folder"
  fi
  echo "$folder"
}

# need_rclone ARCH: prints the path of rclone for that architecture.
need_rclone() {
  local prefix=$cache/tools/rclone-$rclone_release-$1
  if [ "$1" = x86_64 ]; then
    need_tool rclone && readlink "$cache/bin/rclone"
    return
  fi
  if [ ! -x "$prefix/bin/rclone" ]; then
    say "building rclone for $1"
    CGO_ENABLED=0 GOARCH=$(debian_name "$1") go build -C "$(rclone_source)" -trimpath -o "$prefix/bin/rclone" . || exit
  fi
  echo "$prefix/bin/rclone"
}

rclone_source() { (cd / && go mod download -json "github.com/rclone/rclone@v$rclone_release" | grep -oP '"Dir": "\K[^"]+'); }

# released_source: prints a folder that holds the files of the latest release.
released_source() {
  local folder=$cache/released-$released
  if [ ! -e "$folder" ]; then
    git -C "$repo" cat-file -e "$released^{commit}" || die "this clone lacks the commit $released; run: git fetch --unshallow"
    rm -rf "$folder.draft" && mkdir "$folder.draft"
    git -C "$repo" archive "$released" | tar -x -C "$folder.draft" || exit
    mv -T "$folder.draft" "$folder"
  fi
  echo "$folder"
}

# archive TAR_ARGUMENT...: the same files always give the same bytes.
archive() { tar --create --format=gnu --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=u+w,go-w,a+rX "$@"; }

# require_go_test: passes the output of `go test -v` on, and fails if no test ran. Parallel tests scatter their
# messages, so it ends with those of each test that failed.
require_go_test() {
  local line ran='' test=none failed=()
  local -A messages
  while IFS= read -r line; do
    printf '%s\n' "$line"
    if [[ $line =~ ^===\ [A-Z]+\ +([^ ]+) ]]; then
      test=${BASH_REMATCH[1]}
    elif [[ $line =~ ^\ *---\ (PASS|FAIL|SKIP):\ ([^ ]+) ]]; then
      ran=1
      [ "${BASH_REMATCH[1]}" != FAIL ] || failed+=("${BASH_REMATCH[2]}")
    elif [[ $line == '    '* ]]; then
      messages[$test]+=$line$'\n'
    fi
  done
  for test in "${failed[@]}"; do
    [ -z "${messages[$test]:-}" ] || printf 'FAILED %s\n%s' "$test" "${messages[$test]}"
  done
  [ -n "$ran" ] || die "no test ran"
}
