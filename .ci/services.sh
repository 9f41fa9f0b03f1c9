# shellcheck shell=bash
# Installs the tools that .ci/run and the tests marked #[ignore] require, and starts MinIO and moto on 127.0.0.1.
# Source this file from bash:
#
#   . .ci/services.sh && install_tools && start_services
#   cargo test --all-features -- --include-ignored
#   stop_services
#
# Debian packages are installed system-wide. All other tools are installed in $S3UNPACK_TEST_TOOLS.

ci_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export S3UNPACK_TEST_TOOLS=${S3UNPACK_TEST_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/s3unpack-tests}
service_pids=()
service_directory=

# Each element has the form PROGRAM:PACKAGE.
debian_programs=(
  7zz:7zip bsdtar:libarchive-tools bzip2:bzip2 curl:curl lz4:lz4 shellcheck:shellcheck unzip:unzip xz:xz-utils zip:zip
  zstd:zstd
)
conda_programs=(cargo-deny:cargo-deny minio:minio-server)

install_tools() {
  install_debian_programs && install_conda_programs && install_python_packages
}

install_debian_programs() {
  local entry missing_packages=() sudo_prefix=()
  for entry in "${debian_programs[@]}"; do
    command -v "${entry%:*}" >/dev/null || missing_packages+=("${entry#*:}")
  done
  ((${#missing_packages[@]})) || return 0
  ((EUID == 0)) || sudo_prefix=(sudo)
  "${sudo_prefix[@]}" apt-get update -qq &&
    "${sudo_prefix[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq --no-install-recommends "${missing_packages[@]}"
}

# Only the program is linked into bin/, so that conda's libraries and archivers do not shadow the system's.
install_conda_programs() {
  local entry program prefix
  mkdir -p "$S3UNPACK_TEST_TOOLS/bin"
  for entry in "${conda_programs[@]}"; do
    program=${entry%:*}
    prefix=$S3UNPACK_TEST_TOOLS/conda/${entry#*:}
    [[ -x $prefix/bin/$program ]] || micromamba create -y -q -p "$prefix" -c conda-forge "${entry#*:}" || return
    ln -sf "$prefix/bin/$program" "$S3UNPACK_TEST_TOOLS/bin/"
  done
}

install_python_packages() {
  local venv=$S3UNPACK_TEST_TOOLS/venv
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv" || return
  "$venv/bin/pip" install -q --disable-pip-version-check -r "$ci_directory/requirements.txt" || return
  # Only the Lambda Runtime Interface Emulator in this package is used, so its dependencies are not installed.
  "$venv/bin/pip" install -q --disable-pip-version-check --no-deps aws-sam-cli==1.170.0
}

find_free_port() {
  python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

# Usage: start_service NAME HEALTH_URL COMMAND...
# Runs COMMAND in the background and waits until HEALTH_URL responds. Prints the service's log if it does not respond.
start_service() {
  local log_file=$service_directory/$1.log
  local health_url=$2
  shift 2
  "$@" </dev/null >"$log_file" 2>&1 &
  service_pids+=($!)
  curl -fs --noproxy '*' -o /dev/null --retry 120 --retry-delay 1 --retry-all-errors "$health_url" && return
  echo "error: $health_url returned no successful response after 120 retries; $log_file contains:" >&2
  cat "$log_file" >&2
  return 1
}

start_services() {
  local minio_address moto_port
  service_directory=$(mktemp -d)
  export PATH=$S3UNPACK_TEST_TOOLS/bin:$PATH:$S3UNPACK_TEST_TOOLS/venv/bin
  export S3UNPACK_TEST_PYTHON=$S3UNPACK_TEST_TOOLS/venv/bin/python
  export S3UNPACK_TEST_ACCESS_KEY=local-test-key S3UNPACK_TEST_SECRET_KEY=local-test-key

  minio_address=127.0.0.1:$(find_free_port)
  export S3UNPACK_TEST_ENDPOINT=http://$minio_address
  start_service minio "http://$minio_address/minio/health/cluster" \
    env MINIO_ROOT_USER="$S3UNPACK_TEST_ACCESS_KEY" MINIO_ROOT_PASSWORD="$S3UNPACK_TEST_SECRET_KEY" \
    MINIO_BROWSER=off MINIO_UPDATE=off \
    minio server --quiet --address "$minio_address" --certs-dir "$service_directory/certs" \
    "$service_directory/minio" || return

  moto_port=$(find_free_port)
  export S3UNPACK_TEST_MOTO=http://127.0.0.1:$moto_port
  start_service moto "$S3UNPACK_TEST_MOTO/moto-api/" \
    env AWS_ENDPOINT_URL="$S3UNPACK_TEST_MOTO" AWS_EC2_METADATA_DISABLED=true \
    AWS_ACCESS_KEY_ID="$S3UNPACK_TEST_ACCESS_KEY" AWS_SECRET_ACCESS_KEY="$S3UNPACK_TEST_SECRET_KEY" \
    "$S3UNPACK_TEST_TOOLS/venv/bin/moto_server" -H 127.0.0.1 -p "$moto_port"
}

stop_services() {
  if ((${#service_pids[@]})); then
    kill "${service_pids[@]}" 2>/dev/null || true
    wait "${service_pids[@]}" 2>/dev/null || true
  fi
  [[ -z $service_directory ]] || rm -rf "$service_directory"
  service_pids=()
  service_directory=
  unset S3UNPACK_TEST_ENDPOINT S3UNPACK_TEST_MOTO
}
