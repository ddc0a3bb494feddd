// The two steps that write to the pod's shared folder.

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	mountwarden "mountwarden.invalid/api"
)

func copySelf(_ context.Context, args []string) error {
	if len(args) != 1 {
		return errUsage
	}
	self, err := os.Open("/proc/self/exe")
	if err != nil {
		return err
	}
	defer self.Close()
	return replace(args[0], 0o755, func(to io.Writer) error {
		_, err := io.Copy(to, self)
		return err
	})
}

func pack(ctx context.Context, args []string) error {
	var image mountwarden.VendorImage
	flags := flag.NewFlagSet("pack", flag.ExitOnError)
	flags.Func("file", "a further file, or a whole folder", func(file string) error {
		image.Files = append(image.Files, strings.TrimSpace(file))
		return nil
	})
	if flags.Parse(args); flags.NArg() < 2 {
		return errUsage
	}
	for _, program := range flags.Args()[1:] {
		image.Programs = append(image.Programs, strings.TrimSpace(program))
	}
	image.SearchPath = filepath.SplitList(os.Getenv("PATH"))
	image.LibraryPath = filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))
	return replace(flags.Arg(0), 0o644, func(to io.Writer) error {
		hasCertificates, err := image.WriteArchive(ctx, to)
		if err != nil {
			return fmt.Errorf("cannot pack %s from this image: %w", image.Programs[0], err)
		}
		if !hasCertificates {
			slog.Warn("this image has no CA certificates, so its daemon may refuse every HTTPS server")
		}
		return nil
	})
}

// replace never leaves half a file under that name. A node's reboot runs each step again.
func replace(name string, mode fs.FileMode, write func(io.Writer) error) error {
	draft, err := os.OpenFile(name+".draft", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	if err := errors.Join(write(draft), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), name)
}
