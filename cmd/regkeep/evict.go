package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/control"
)

func evictCommand(c console) *cli.Command {
	bound := bindSettings(config.Client)
	var asked control.EvictOptions
	return &cli.Command{
		Name: "evict", Usage: "Move this node's entries off a living token, so that it can be revoked",
		Description: `
Has the daemon move every entry that is on the token, and says whether it is then
safe to revoke. Exits 3 if anything on this node has the token, or may depend on it
unseen, as heartbeats do. Once you have checked such a thing yourself, -vouch for it.
It revokes the token only if that is a lease of regkeep's own.
regkeep fleet -accessor ID finds the nodes.

Examples:
  regkeep evict -accessor 6a1253d2-1785-24fd-91c2-f8e78c745511
  regkeep evict -accessor 6a1253d2-1785-24fd-91c2-f8e78c745511 -to payments
  regkeep evict -accessor 6a1253d2-1785-24fd-91c2-f8e78c745511 -vouch heartbeats,config`,
		Flags: bound.with(
			textFlag("accessor", parseAccessor(&asked.Accessor), "the token's accessor `ID`, as Consul and Vault show it"),
			textFlag("to", once(&asked.To), "move the entries to the token `NAME`; if not given, the adoption rules choose"),
			textFlag("vouch", parseTopics(&asked.Vouch),
				"take your word for what regkeep cannot see of these `TOPICS`, with commas between them"),
			timeoutFlag("stop waiting after `DURATION`; the daemon goes on"),
		),
		Action: bound.action(func(ctx context.Context, cmd *cli.Command, settings *config.Settings) error {
			if asked.Accessor == "" {
				return usagef("give -accessor, with the token's accessor ID")
			}
			asked.To = strings.TrimSpace(asked.To)
			eviction, err := control.Client{StateDir: settings.StateDir}.Evict(ctx, asked, cmd.Duration("timeout"))
			if err != nil {
				return err
			}
			return cmp.Or(show(c, settings.JSON, eviction, printEviction), problemsIf(!eviction.Safe))
		}),
	}
}

func parseTopics(topics *[]control.Topic) func(string) error {
	return func(value string) error {
		for word := range strings.SplitSeq(value, ",") {
			topic := control.Topic(strings.TrimSpace(word))
			if !slices.Contains(control.Topics(), topic) {
				return fmt.Errorf("there is no topic %q; give some of %s", topic, joinTopics(control.Topics()))
			}
			*topics = append(*topics, topic)
		}
		return nil
	}
}

func joinTopics(topics []control.Topic) string {
	var words []string
	for _, topic := range topics {
		words = append(words, string(topic))
	}
	slices.Sort(words)
	return strings.Join(slices.Compact(words), ",")
}

func topicsOf(dependents []control.Dependent) string {
	var topics []control.Topic
	for _, d := range dependents {
		topics = append(topics, d.Topic)
	}
	return joinTopics(topics)
}

func printEviction(p printer, e *control.Eviction) {
	switch {
	case e.Withheld:
		p.wrap(0, "Nothing was done: the token %s is a lease of regkeep's, and evict would revoke it at once.", string(e.Token))
	case e.Token == "":
		p.line("No entry that regkeep can read is registered under that token.")
	default:
		p.line("Moved %s off the token %s.", counted(len(e.Moved), "entry", "entries"), string(e.Token))
	}
	printEntries(p, e.Left)
	if len(e.Left) > 0 {
		p.paragraph("Those are still on it. Have their owners register them under another token. " +
			"-to NAME moves those that were there before the first evict.")
	}
	printDependents(p, "Still in use:", e.Holders)
	printDependents(p, "Unknown:", e.Unknown)
	switch inUse := len(e.Left)+len(e.Holders) > 0; {
	case e.Revoked:
		p.paragraph("It is revoked: the Consul servers do not know it.")
	case inUse:
		p.paragraph("It is not safe to revoke yet.")
	case !e.Safe:
		p.paragraph("It is unknown whether it is safe to revoke. When you have seen to the above, run this again with -vouch %s.",
			topicsOf(slices.Concat(e.Unknown, e.Vouched)))
	case len(e.Vouched) > 0:
		p.paragraph("On your word for %s, it is safe to revoke for this node. It is not revoked yet.", topicsOf(e.Vouched))
	default:
		p.paragraph("It is safe to revoke for this node: no service, check, proxy or slot here depends on it. It is not revoked yet.")
	}
}

func printDependents(p printer, heading string, dependents []control.Dependent) {
	if len(dependents) > 0 {
		p.line("\n%s", heading)
	}
	for _, d := range dependents {
		p.wrap(2, "%s: %s", string(d.Topic), d.Reason)
		p.next(4, d.Next)
	}
}
