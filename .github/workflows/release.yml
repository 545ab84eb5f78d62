name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
  packages: write
env:
  TOKEN: ${{ github.token }}
jobs:
  image:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - env:
          ARCH: ${{ matrix.arch }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH"
          docker build --file Containerfile --tag "$image" .
          docker run --rm "$image" inspect --sim h100-sxm-80gb
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"
  publish:
    needs: image
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: |
          repository="ghcr.io/${GITHUB_REPOSITORY,,}" version="${GITHUB_REF_NAME#v}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker buildx imagetools create --tag "$repository:$version" "$repository:$version"-{amd64,arm64}
          sed -i "s|repository: localhost/gpuwright|repository: $repository|" charts/gpuwright/values.yaml
          helm package charts/gpuwright --version "$version" --app-version "$version"
          helm push "gpuwright-$version.tgz" "oci://${repository%/*}/charts"
