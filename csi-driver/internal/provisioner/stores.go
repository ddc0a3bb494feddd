package provisioner

import (
	"context"
	"fmt"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"mountwarden.invalid/csi-driver/internal/chroot"
	"mountwarden.invalid/csi-driver/internal/claim"
	"mountwarden.invalid/csi-driver/internal/source"
	"mountwarden.invalid/csi-driver/internal/volume"
)

// storeFolders makes and deletes folders of stores, with the commands of their profiles.
type storeFolders struct {
	options Options
}

func (s storeFolders) create(ctx context.Context, planned claim.Volume, daemon source.Daemon) error {
	commands, err := s.commands(ctx, planned, daemon)
	if err != nil {
		return err
	}
	return s.run(ctx, commands, commands.Create)
}

func (s storeFolders) delete(ctx context.Context, stored claim.Volume, daemon source.Daemon) error {
	commands, err := s.commands(ctx, stored, daemon)
	if err != nil {
		return err
	}
	if len(commands.Delete) == 0 {
		return fmt.Errorf("profile %s cannot delete a folder; add claims.delete to it", daemon.ProfileName)
	}
	return s.run(ctx, commands, commands.Delete)
}

func (s storeFolders) run(ctx context.Context, commands volume.ClaimCommands, argv []string) error {
	if len(argv) == 0 {
		return nil
	}
	return s.options.Runner.Run(ctx, chroot.Command{Runtime: commands.Runtime, Argv: argv, Env: commands.Env, Secrets: commands.Secrets})
}

func (s storeFolders) commands(ctx context.Context, of claim.Volume, daemon source.Daemon) (volume.ClaimCommands, error) {
	var keys map[string]string
	if ref := of.ProvisionerSecret; ref != nil {
		secret, err := s.options.API.CoreV1().Secrets(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
		if err != nil {
			return volume.ClaimCommands{}, fmt.Errorf("cannot read the Secret %s (%w); create it", ref, err)
		}
		keys = map[string]string{}
		for key, value := range secret.Data {
			keys[key] = string(value)
		}
	}
	commands, err := volume.PlanClaimCommands(daemon, keys, func(audience string) (string, error) { return s.token(ctx, audience) })
	if err != nil && of.ProvisionerSecret != nil {
		err = fmt.Errorf("the Secret %s: %w", of.ProvisionerSecret, err)
	}
	return commands, err
}

// token returns the provisioner's own identity, since a claim has no pod.
func (s storeFolders) token(ctx context.Context, audience string) (string, error) {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: []string{audience}}}
	reply, err := s.options.API.CoreV1().ServiceAccounts(s.options.Namespace).CreateToken(ctx, s.options.Name, request, metav1.CreateOptions{})
	if err != nil {
		return "", fmt.Errorf("cannot get a token for %q: %w", audience, err)
	}
	return reply.Status.Token, nil
}
