// The project's build tools. They are a separate module, so that their requirements do not reach importers of
// the client. The module's path is below the client's, so that they can import its internal packages.
module mountwarden.invalid/api/tools

go 1.26.0

require (
	github.com/google/go-containerregistry v0.22.1
	mountwarden.invalid/api v0.0.0
)

require (
	github.com/klauspost/compress v1.19.2 // indirect
	github.com/opencontainers/go-digest v1.0.0 // indirect
	github.com/opencontainers/image-spec v1.1.1 // indirect
	golang.org/x/sync v0.22.0 // indirect
)

replace mountwarden.invalid/api => ../
