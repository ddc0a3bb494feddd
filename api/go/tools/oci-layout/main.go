// Command oci-layout writes a multi-architecture image as an OCI layout. See scripts/build-image.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

var listPlatforms = flag.Bool("list-platforms", false, "also list each architecture in the top index")

func main() {
	log.SetFlags(0)
	log.SetPrefix("oci-layout: ")
	flag.Parse()
	args := flag.Args()
	if len(args) < 4 {
		log.Fatal("usage: oci-layout [--list-platforms] REPOSITORY TAG LAYERS OUTPUT [ENTRYPOINT...]")
	}
	if err := write(args[0], args[1], args[2], args[3], args[4:]); err != nil {
		log.Fatal(err)
	}
}

// write makes one image from each ARCHITECTURE.tar or ARCHITECTURE.tar.zst in the folder layers.
func write(repository, tag, layers, output string, entrypoint []string) error {
	files, err := os.ReadDir(layers)
	if err != nil {
		return err
	}
	if len(files) == 0 {
		return fmt.Errorf("%s is empty; add a layer such as amd64.tar", layers)
	}
	var images []v1.Image
	var platforms []v1.Platform
	var index v1.ImageIndex = empty.Index
	for _, file := range files {
		architecture, _, _ := strings.Cut(file.Name(), ".")
		platform := v1.Platform{OS: "linux", Architecture: architecture}
		image, err := newImage(filepath.Join(layers, file.Name()), platform, entrypoint)
		if err != nil {
			return err
		}
		images, platforms = append(images, image), append(platforms, platform)
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &platform}})
	}

	folder, err := layout.Write(output, empty.Index)
	if err != nil {
		return err
	}
	// The name refers to a nested index, from which each client picks its architecture.
	name := repository + ":" + tag
	annotations := map[string]string{"io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag}
	if err := folder.AppendIndex(index, layout.WithAnnotations(annotations)); err != nil {
		return err
	}
	if *listPlatforms {
		for i, image := range images {
			if err := folder.AppendImage(image, layout.WithPlatform(platforms[i])); err != nil {
				return err
			}
		}
	}
	return writeDockerManifest(folder, name, images[0])
}

// readLayer keeps the file's bytes. The library's own reader would gzip a plain tar.
func readLayer(file string) (v1.Layer, error) {
	if path.Ext(file) == ".zst" {
		return tarball.LayerFromFile(file, tarball.WithMediaType(types.OCILayerZStd))
	}
	data, err := os.ReadFile(file)
	return static.NewLayer(data, types.OCIUncompressedLayer), err
}

func newImage(layerFile string, platform v1.Platform, entrypoint []string) (v1.Image, error) {
	layer, err := readLayer(layerFile)
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	// A fixed time keeps the build reproducible.
	epoch := v1.Time{Time: time.Unix(0, 0).UTC()}
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		Architecture: platform.Architecture,
		OS:           platform.OS,
		Created:      epoch,
		RootFS:       v1.RootFS{Type: "layers"},
		Config:       v1.Config{Env: []string{"PATH=/usr/bin"}, Entrypoint: entrypoint},
	})
	if err != nil {
		return nil, err
	}
	return mutate.Append(base, mutate.Addendum{Layer: layer, History: v1.History{Created: epoch}})
}

// writeDockerManifest adds the file that older versions of `docker load` read. It can name only one architecture.
func writeDockerManifest(folder layout.Path, name string, image v1.Image) error {
	manifest, err := image.Manifest()
	if err != nil {
		return err
	}
	blob := func(of v1.Descriptor) string { return path.Join("blobs", of.Digest.Algorithm, of.Digest.Hex) }
	text, err := json.Marshal(tarball.Manifest{{
		Config:   blob(manifest.Config),
		RepoTags: []string{name},
		Layers:   []string{blob(manifest.Layers[0])},
	}})
	if err != nil {
		return err
	}
	return folder.WriteFile("manifest.json", text, 0o644)
}
