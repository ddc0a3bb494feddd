// What an SFTP server needs beyond rclone.

package main

import (
	"cmp"
	"crypto/ed25519"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"strings"

	"github.com/pkg/sftp"
	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"mountwarden.invalid/csi-driver/internal/remote"
)

type sshServer struct {
	name remote.Name
}

func (s sshServer) address() string {
	return net.JoinHostPort(strings.Trim(s.name.Setting("host"), "[]"), cmp.Or(s.name.Setting("port"), "22"))
}

func (s sshServer) applySecrets() error {
	s.name.SetDefault("key_file", secretFile("privateKey"))
	if secretFile("knownHosts") == "" {
		return nil
	}
	s.name.SetDefault("known_hosts_file", secretFile("knownHosts"))
	_, algorithms, err := s.knownKeys()
	s.name.SetDefault("host_key_algorithms", strings.Join(algorithms, " "))
	return err
}

// knownKeys also returns the algorithms of the server's known keys. Unless asked for one of those, a server
// with several keys may show another one.
func (s sshServer) knownKeys() (check ssh.HostKeyCallback, algorithms []string, err error) {
	if check, err = knownhosts.New(s.name.Setting("known_hosts_file")); err != nil {
		return nil, nil, fmt.Errorf("the Secret's knownHosts is not the output of ssh-keyscan: %w", err)
	}
	// The refusal of a wrong key lists the right ones.
	wrong, _ := ssh.NewPublicKey(make(ed25519.PublicKey, ed25519.PublicKeySize))
	refusal, _ := errors.AsType[*knownhosts.KeyError](check(s.address(), &net.TCPAddr{}, wrong))
	if refusal == nil || len(refusal.Want) == 0 {
		return nil, nil, fmt.Errorf("the Secret's knownHosts has no key for %s; add the output of ssh-keyscan", knownhosts.Normalize(s.address()))
	}
	for _, known := range refusal.Want {
		if known.Key.Type() == ssh.KeyAlgoRSA {
			algorithms = append(algorithms, ssh.KeyAlgoRSASHA512, ssh.KeyAlgoRSASHA256)
		}
		algorithms = append(algorithms, known.Key.Type())
	}
	return check, algorithms, nil
}

func (s sshServer) dial() (*ssh.Client, error) {
	settings := &ssh.ClientConfig{User: s.name.Setting("user"), Timeout: connectTimeout}
	var err error
	if settings.HostKeyCallback, settings.HostKeyAlgorithms, err = s.knownKeys(); err != nil {
		return nil, err
	}
	if key := secret("privateKey"); key != "" {
		signer, err := ssh.ParsePrivateKey([]byte(key))
		if err != nil {
			return nil, fmt.Errorf("the Secret's privateKey: %w", err)
		}
		settings.Auth = append(settings.Auth, ssh.PublicKeys(signer))
	}
	if password := secret("password"); password != "" {
		// As rclone does. Some servers ask for a password only through PAM.
		answer := func(_, _ string, questions []string, _ []bool) ([]string, error) {
			return slices.Repeat([]string{password}, len(questions)), nil
		}
		settings.Auth = append(settings.Auth, ssh.Password(password), ssh.KeyboardInteractive(answer))
	}
	return ssh.Dial("tcp", s.address(), settings)
}

// purge does not use rclone, which would follow a symbolic link out of the folder, and cannot remove one.
func (s sshServer) purge(folder string) error {
	connection, err := s.dial()
	if err != nil {
		return err
	}
	defer connection.Close()
	client, err := sftp.NewClient(connection)
	if err != nil {
		return err
	}
	found, err := client.Lstat(folder)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !found.IsDir():
		return errors.New("it is a file or a symbolic link, not a folder")
	}
	return client.RemoveAll(folder)
}
